# Encrypts Secrets and ConfigMaps with your own key. Changing the Secret's bytes is a rotation.
# This key is public. Outside the sandbox, make one:
#   head -c 32 /dev/urandom | kubectl -n tenant-a create secret generic my-key --from-file=key=/dev/stdin
apiVersion: v1
kind: Secret
metadata:
  name: my-key
  namespace: tenant-a
stringData:
  key: an-example-key-of-just-32-bytes!
---
apiVersion: planekeeper.io/v1alpha1
kind: EncryptionPolicy
metadata:
  name: main
  namespace: tenant-a
spec:
  apiServer:
    name: kube-apiserver
    kubeconfig: {secretName: admin-kubeconfig}
  resources: [secrets, configmaps]
  key:
    secretRef: {name: my-key, cipher: aescbc}
