# The fleet's power policy, once kustomization.yaml lists the component `governor`.
# It needs no watt figure, so it suits every board.
kind: efficient
target_share: 0.8
