# Rotates with no restart, by editing one Secret. The policy creates it and reports NotMounted until you mount it:
#   kubectl -n tenant-a patch deployment kube-apiserver --type json --patch-file examples/patches/reload.yaml
# Start from a guest that has had no other policy. docs/recipes.md covers a switch from Rollout.
apiVersion: planekeeper.io/v1alpha1
kind: EncryptionPolicy
metadata:
  name: main
  namespace: tenant-a
spec:
  apiServer:
    name: kube-apiserver
    kubeconfig: {secretName: admin-kubeconfig}
  delivery:
    mode: Reload
    reload: {secretName: encryption-config}
  key:
    generated: {}
