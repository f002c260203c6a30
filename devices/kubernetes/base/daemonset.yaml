# What every kind of board shares. Each folder in ../boards gives it a name, a node label, an image and its memory.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: dsa-edge
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: dsa-edge
  # A version that crashes soon after its start must not count as available.
  minReadySeconds: 30
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # A board has memory for one model and takes one governor, so the old pod goes first.
      maxSurge: 0
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: dsa-edge
    spec:
      runtimeClassName: nvidia
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The daemon drains for 20 s, and then restores the clocks.
      terminationGracePeriodSeconds: 40
      # Wrong weights can still answer a question, so their outputs are compared with those stored at export.
      initContainers:
        - name: check
          image: dsa-edge
          args: [deploy, check, /opt/dsa-edge/bundle, --backend, cuda]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: kernels, mountPath: /var/cache/dsa-edge}
            - {name: tmp, mountPath: /tmp}
      containers:
        - name: dsa-edge
          image: dsa-edge
          # With --backend auto, a pod that cannot reach the GPU would run on the CPU and look healthy.
          args: [serve, /opt/dsa-edge/bundle, --host, 0.0.0.0, --backend, cuda]
          env:
            - name: DSA_EDGE_ROOT
              value: /host
            - name: DSA_EDGE_API_KEY
              valueFrom:
                secretKeyRef: {name: dsa-edge, key: api-key}
          ports:
            # The board's own programs find it where they would find the systemd service.
            - {name: http, containerPort: 8000, hostPort: 8000, hostIP: 127.0.0.1}
          # A pod has started once it has answered a question.
          startupProbe:
            exec:
              command:
                - sh
                - -c
                - >-
                  printf 'Authorization: Bearer %s' "$DSA_EDGE_API_KEY" |
                  curl --silent --show-error --fail --noproxy '*' --header @- --header 'Content-Type: application/json'
                  --data '{"prompt": "The capital of Italy is", "max_tokens": 4, "temperature": 0}'
                  http://127.0.0.1:8000/v1/completions
            periodSeconds: 10
            timeoutSeconds: 60
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          # /health fails when the GPU is wedged, and /health/live does not.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          # There is no limit on memory. The daemon checks what is free before it loads the model.
          resources:
            requests: {cpu: 500m}
          # Root owns the GPU's devices and the clocks' files, so it needs no capability.
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: sys, mountPath: /host/sys, readOnly: true}
            - {name: device-tree, mountPath: /host/proc/device-tree, readOnly: true}
            - {name: boot-id, mountPath: /host/proc/sys/kernel/random, readOnly: true}
            - {name: nvpmodel-conf, mountPath: /host/etc/nvpmodel.conf, readOnly: true}
            - {name: nvpmodel-state, mountPath: /host/var/lib/nvpmodel, readOnly: true}
            - {name: journal, mountPath: /host/var/lib/dsa-edge}
            - {name: kernels, mountPath: /var/cache/dsa-edge}
            - {name: policies, mountPath: /etc/dsa-edge, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      # The host's /etc and /proc are not mounted whole, since they hold the node's credentials.
      volumes:
        # The GPU's clock, the sensors, and the memory's cap, which has another path on JetPack 7.2.
        - name: sys
          hostPath: {path: /sys, type: Directory}
        - name: device-tree
          hostPath: {path: /sys/firmware/devicetree/base, type: Directory}
        - name: boot-id
          hostPath: {path: /proc/sys/kernel/random, type: Directory}
        - name: nvpmodel-conf
          hostPath: {path: /etc/nvpmodel.conf, type: File}
        - name: nvpmodel-state
          hostPath: {path: /var/lib/nvpmodel, type: DirectoryOrCreate}
        # The governor's lock and journal, from which the next pod restores the clocks after a kill.
        - name: journal
          hostPath: {path: /var/lib/dsa-edge, type: DirectoryOrCreate}
        - name: kernels
          hostPath: {path: /var/cache/dsa-edge-pod, type: DirectoryOrCreate}
        - name: policies
          configMap: {name: dsa-edge-policies}
        - name: tmp
          emptyDir: {}
