# The whole fleet. Name your images here, and run `kubectl apply -k` on this folder. docs/fleet.md has the steps.
namespace: dsa-edge
images:
  - {name: dsa-edge-jetpack6, newName: registry.example.com/dsa-edge, newTag: jetpack6-1}
  - {name: dsa-edge-jetpack7, newName: registry.example.com/dsa-edge, newTag: jetpack7-1}
# These files appear in /etc/dsa-edge. A change to one rolls out as a new image does.
configMapGenerator:
  - name: dsa-edge-policies
    files: [power.yaml]
# No pod changes a clock until this line is uncommented. The pods then follow power.yaml.
# components: [governor]
resources:
  - namespace.yaml
  - service.yaml
  - boards/agx-orin-32
  - boards/agx-orin-64
  - boards/agx-orin-industrial
  - boards/agx-thor
  - boards/orin-nano-4
  - boards/orin-nano-8
  - boards/orin-nx-16
  - boards/orin-nx-8
  - boards/thor-t4000
