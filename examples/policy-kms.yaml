# Encrypts Secrets through a KMS v2 plugin, which Planekeeper adds to the apiserver's pods.
# Outside the sandbox, use your plugin's image and arguments, and leave out /proc/self/cwd.
# The next key needs another name, container, volume and socket: both plugins run during a rotation.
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
    kms:
      name: vault-1
      endpoint: unix:///proc/self/cwd/kms/vault-1/kms.sock
      sidecars:
      - name: kms-vault-1
        image: planekeeper.local/sandbox-kms
        args: [--listen=unix:///kms/vault-1/kms.sock, --key=vault-1]
        volumeMounts:
        - {name: kms-vault-1, mountPath: /kms/vault-1}
      volumes:
      - {name: kms-vault-1, emptyDir: {}}
      volumeMounts:
      - {name: kms-vault-1, mountPath: /kms/vault-1}
