# Encrypts the cluster that Planekeeper runs in, if kubeadm runs its apiservers. See docs/static-pods.md.
apiVersion: planekeeper.io/v1alpha1
kind: EncryptionPolicy
metadata:
  name: main
  namespace: kube-system
spec:
  apiServer:
    kind: StaticPod
    name: kube-apiserver
  delivery:
    mode: Reload
    reload:
      hostPath: /etc/kubernetes/encryption/config.yaml
  key:
    generated: {}
