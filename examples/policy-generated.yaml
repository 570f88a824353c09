# Encrypts Secrets with a key that Planekeeper makes, and replaces it every 90 days.
apiVersion: planekeeper.io/v1alpha1
kind: EncryptionPolicy
metadata:
  name: main
  namespace: tenant-a
spec:
  apiServer:
    name: kube-apiserver
    kubeconfig: {secretName: admin-kubeconfig}
  key:
    generated: {cipher: secretbox}
  rotation:
    every: 90d
