# Takes a snapshot of etcd after each sweep, before the old key leaves the config. In the policy:
#
#   rotation:
#     hooks: [{before: Retiring, cronJob: etcd-backup}]
#
# Set the image, the endpoint, the Secret and the claim to your own.
apiVersion: batch/v1
kind: CronJob
metadata: {name: etcd-backup, namespace: tenant-a}
spec:
  schedule: "@daily"
  suspend: true    # a hook uses only the template
  jobTemplate:
    spec:
      backoffLimit: 2
      activeDeadlineSeconds: 1800    # a Job that hangs would hold the rotation for ever
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          containers:
          - name: snapshot
            image: registry.invalid/etcd    # any image with etcdctl, such as the one that your etcd runs
            command: [etcdctl, snapshot, save, /backups/$(POD).db]
            env:
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: ETCDCTL_ENDPOINTS, value: "https://etcd:2379"}    # exactly one
            - {name: ETCDCTL_CACERT, value: /client/ca.crt}
            - {name: ETCDCTL_CERT, value: /client/tls.crt}
            - {name: ETCDCTL_KEY, value: /client/tls.key}
            volumeMounts:
            - {name: client, mountPath: /client, readOnly: true}
            - {name: backups, mountPath: /backups}
          volumes:
          - {name: client, secret: {secretName: etcd-client}}
          - {name: backups, persistentVolumeClaim: {claimName: etcd-backups}}
