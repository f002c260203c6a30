# Has every pod govern its board's clocks by power.yaml.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --power=/etc/dsa-edge/power.yaml}
      - {op: test, path: /spec/template/spec/containers/0/volumeMounts/0/name, value: sys}
      - {op: replace, path: /spec/template/spec/containers/0/volumeMounts/0/readOnly, value: false}
