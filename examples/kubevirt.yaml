# A KubeVirt whose infra replicas follow the nodes. docs/kubevirt.md walks through it in the sandbox.
apiVersion: v1
kind: Namespace
metadata:
  name: kubevirt
---
apiVersion: kubevirt.io/v1
kind: KubeVirt
metadata:
  name: kubevirt
  namespace: kubevirt
  labels:
    planekeeper.io/mode: manage  # `observe` if the HyperConverged operator owns this object
spec:
  workloadUpdateStrategy:
    workloadUpdateMethods: [LiveMigrate]
