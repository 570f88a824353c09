# A generated key for each control plane whose namespace and workload have these labels. See docs/fleet.md.
apiVersion: planekeeper.io/v1alpha1
kind: EncryptionPolicySet
metadata:
  name: tenants
spec:
  namespaceSelector:
    matchLabels: {tenant: "true"}
  workloadSelector:
    matchLabels: {component: kube-apiserver}
  template:
    spec:
      apiServer:
        kubeconfig:
          secretName: $(NAME)-admin-kubeconfig
      key:
        generated: {}
      rotation:
        every: 90d
  waves: [1, 10%, 100%]
  soak: 30m
