apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: encryptionpolicies.planekeeper.io
spec:
  group: planekeeper.io
  scope: Namespaced
  names:
    kind: EncryptionPolicy
    listKind: EncryptionPolicyList
    plural: encryptionpolicies
    singular: encryptionpolicy
    shortNames: [encpol]
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
    - {name: Phase, type: string, jsonPath: .status.phase}
    - {name: Provider, type: string, jsonPath: .status.activeKey.provider}
    - {name: Key, type: string, jsonPath: .status.activeKey.name}
    - {name: Waiting, type: string, jsonPath: '.status.blockers[0].reason'}
    - {name: Verified, type: string, jsonPath: '.status.conditions[?(@.type=="Verified")].status', priority: 1}
    - {name: Escrowed, type: string, jsonPath: '.status.conditions[?(@.type=="Escrowed")].status', priority: 1}
    - {name: Workload, type: string, jsonPath: .spec.apiServer.name, priority: 1}
    - {name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].message', priority: 1}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    schema:
      openAPIV3Schema:
        description: >-
          The key that a kube-apiserver workload encrypts its stored objects with. Every reference is to the
          policy's own namespace. Whoever may edit a policy can add containers to the apiserver's pods.
        type: object
        required: [spec]
        properties:
          apiVersion: {type: string}
          kind: {type: string}
          metadata: {type: object}
          spec:
            description: The wanted encryption.
            type: object
            required: [apiServer, key]
            x-kubernetes-validations:
            - rule: self.delivery.mode != 'Reload' || self.apiServer.attestation != 'Disabled'
              message: Reload delivery needs attestation, as nothing else shows which config a pod has loaded
            - rule: >-
                self.delivery.mode != 'Reload' || !has(self.key.kms) ||
                ((!has(self.key.kms.sidecars) || size(self.key.kms.sidecars) == 0) &&
                (!has(self.key.kms.volumes) || size(self.key.kms.volumes) == 0) &&
                (!has(self.key.kms.volumeMounts) || size(self.key.kms.volumeMounts) == 0))
              message: Reload delivery never touches the workload, so it cannot add sidecars, volumes or volumeMounts
            - rule: >-
                (self.apiServer.kind == 'StaticPod') ==
                (has(self.delivery.reload) && has(self.delivery.reload.hostPath))
              message: a StaticPod needs delivery.mode Reload with delivery.reload.hostPath, and no other kind may have that
            - rule: "!has(self.keepKeys) || !has(self.revokedKeys) || !self.keepKeys.exists(k, k in self.revokedKeys)"
              message: a key cannot be in both keepKeys and revokedKeys
            properties:
              apiServer:
                description: The workload that runs kube-apiserver, and how to reach it.
                type: object
                required: [name]
                x-kubernetes-validations:
                - rule: has(self.kubeconfig) || self.kind == 'StaticPod'
                  message: kubeconfig is required, except for a StaticPod
                properties:
                  kind:
                    description: The workload's kind. Immutable.
                    type: string
                    enum: [Deployment, StatefulSet, StaticPod]
                    default: Deployment
                    x-kubernetes-validations:
                    - {rule: self == oldSelf, message: kind is immutable}
                  name:
                    description: The workload's name. For a StaticPod, the mirror pods' name without "-<node>". Immutable.
                    type: string
                    maxLength: 253
                    pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$'
                    x-kubernetes-validations:
                    - {rule: self == oldSelf, message: name is immutable}
                  container:
                    description: The container that runs kube-apiserver.
                    type: string
                    default: kube-apiserver
                    maxLength: 63
                    pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?$'
                  port:
                    description: >-
                      The port that each pod serves on. Defaults to the container's --secure-port, else its
                      first port, else 6443.
                    type: integer
                    minimum: 1
                    maximum: 65535
                  attestation:
                    description: >-
                      Auto asks each pod, at its own IP, which config it has loaded. Choose Disabled only
                      where pod IPs cannot be reached.
                    type: string
                    enum: [Auto, Disabled]
                    default: Auto
                  canary:
                    description: >-
                      Whether to test keys and notice restores with small objects of our own in the guest.
                      Auto does so where the kubeconfig may; Required stalls where it may not.
                    type: string
                    enum: [Auto, Required, Disabled]
                    default: Auto
                  etcdQuota:
                    description: >-
                      The --quota-backend-bytes of the guest's etcd, such as 8Gi, which a sweep stays clear of.
                      Defaults to 2Gi. What the datastore reports comes first.
                    type: string
                    maxLength: 17
                    pattern: '^[1-9][0-9]{0,14}([MGT]i?)?$'
                  kubeconfig:
                    description: >-
                      A kubeconfig for the guest cluster, with an embedded CA and an embedded token or
                      client certificate. A StaticPod needs none, as its guest is this cluster.
                    type: object
                    required: [secretName]
                    properties:
                      secretName:
                        description: The Secret that holds it.
                        type: string
                        maxLength: 253
                        pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$'
                      dataKey:
                        description: Its key in the Secret's data.
                        type: string
                        default: kubeconfig
                        maxLength: 253
                        pattern: '^[-._a-zA-Z0-9]+$'
                      tlsSecretName:
                        description: >-
                          A kubernetes.io/tls Secret whose ca.crt, tls.crt and tls.key stand in for the files
                          that the kubeconfig names.
                        type: string
                        maxLength: 253
                        pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$'
                      server:
                        description: Replaces the kubeconfig's server.
                        type: string
                        maxLength: 512
                        pattern: '^https://\S+$'
                      tlsServerName:
                        description: The name to verify the serving certificate against. Defaults to the server's.
                        type: string
                        maxLength: 253
                        pattern: '^[-._:a-zA-Z0-9]+$'
              delivery:
                description: How a config reaches the apiservers. Immutable; a re-created policy goes on from the keyring.
                type: object
                default: {mode: Rollout}
                x-kubernetes-validations:
                - {rule: self == oldSelf, message: 'delivery is immutable; delete the policy and create it again'}
                - rule: has(self.reload) == (self.mode == 'Reload')
                  message: reload must be set when mode is Reload, and only then
                properties:
                  mode:
                    description: >-
                      Rollout patches the pod template. Reload edits one Secret that you mount, and before
                      Kubernetes 1.34 needs the canary.
                    type: string
                    enum: [Rollout, Reload]
                    default: Rollout
                  reload:
                    description: Where the apiserver reloads its config from.
                    type: object
                    x-kubernetes-validations:
                    - rule: has(self.secretName) != has(self.hostPath)
                      message: set exactly one of secretName and hostPath
                    properties:
                      hostPath:
                        description: For a StaticPod, the config's path on each control-plane node.
                        type: string
                        maxLength: 512
                        pattern: '^(/[-_a-zA-Z0-9][-._a-zA-Z0-9]*){2,}$'
                      secretName:
                        description: The Secret's name. It is created if it is missing and no config is in use.
                        type: string
                        maxLength: 253
                        pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$'
                      dataKey:
                        description: The config's key in the Secret's data.
                        type: string
                        default: config.yaml
                        maxLength: 253
                        pattern: '^[-._a-zA-Z0-9]+$'
              resources:
                description: >-
                  What to encrypt, in EncryptionConfiguration syntax: secrets, widgets.example.com,
                  *.example.com, *. or *.*. Omitted, it is what is encrypted already, else secrets.
                type: array
                minItems: 1
                maxItems: 64
                x-kubernetes-list-type: set
                items:
                  type: string
                  maxLength: 317
                  pattern: '^(\*\.\*|\*\.|[a-z][-a-z0-9]*|(\*|[a-z][-a-z0-9]*)(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)+)$'
                  x-kubernetes-validations:
                  - rule: "!self.endsWith('.events.k8s.io')"
                    message: use `events`; both event APIs share one storage
                  - rule: "!self.endsWith('.extensions')"
                    message: the extensions group no longer exists
                  - rule: "!(self in ['apiserveripinfo', 'serviceipallocations', 'servicenodeportallocations'])"
                    message: a resource with no REST API cannot be encrypted
              key:
                description: The key to write with. Set exactly one field.
                type: object
                x-kubernetes-validations:
                - rule: '[has(self.generated), has(self.secretRef), has(self.kms), has(self.plaintext)].exists_one(x, x)'
                  message: set exactly one of generated, secretRef, kms and plaintext
                properties:
                  generated:
                    description: A random key, made by the controller and kept in the keyring.
                    type: object
                    properties:
                      cipher:
                        description: An aesgcm key must be rotated before about 200,000 writes.
                        type: string
                        enum: [secretbox, aescbc, aesgcm]
                        default: secretbox
                  secretRef:
                    description: Your own key. It is copied into the keyring, so editing the Secret is a rotation.
                    type: object
                    required: [name]
                    properties:
                      name:
                        description: The Secret that holds the key.
                        type: string
                        maxLength: 253
                        pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$'
                      dataKey:
                        description: Its key in the Secret's data. The value is raw bytes, 32 of them (for AES also 16 or 24).
                        type: string
                        default: key
                        maxLength: 253
                        pattern: '^[-._a-zA-Z0-9]+$'
                      cipher:
                        description: An aesgcm key must be rotated before about 200,000 writes.
                        type: string
                        enum: [secretbox, aescbc, aesgcm]
                        default: secretbox
                  kms:
                    description: A KMS v2 plugin.
                    type: object
                    required: [name, endpoint]
                    properties:
                      name:
                        description: >-
                          The key's identity, stored with every object. A new name is a rotation. Any other
                          change must reach the same key, and is tried first or needs approval.
                        type: string
                        maxLength: 200
                        pattern: '^[-._a-zA-Z0-9]+$'
                      endpoint:
                        description: The plugin's socket, as the apiserver's container sees it.
                        type: string
                        maxLength: 115
                        pattern: '^unix:///\S+$'
                      timeout:
                        description: How long the apiserver waits for the plugin.
                        type: string
                        default: 3s
                        maxLength: 32
                        pattern: '^([0-9]{1,6}(\.[0-9]+)?(ms|s|m))+$'
                        x-kubernetes-validations:
                        - {rule: "duration(self) > duration('0s')", message: timeout must be positive}
                      sidecars:
                        description: >-
                          Containers to add to the apiserver's pods for as long as this key is in the config.
                          Two keys in one config need different container names and sockets. Each is a native
                          sidecar, which outlives the apiserver, unless its restartPolicy is "".
                        type: array
                        maxItems: 8
                        x-kubernetes-list-type: map
                        x-kubernetes-list-map-keys: [name]
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          required: [name, image]
                          properties:
                            name: {type: string, maxLength: 63, pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?$'}
                            image: {type: string, minLength: 1}
                      volumes:
                        description: Volumes to add to the apiserver's pods.
                        type: array
                        maxItems: 16
                        x-kubernetes-list-type: map
                        x-kubernetes-list-map-keys: [name]
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          required: [name]
                          properties:
                            name: {type: string, maxLength: 63, pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?$'}
                      volumeMounts:
                        description: Mounts to add to the apiserver's container.
                        type: array
                        maxItems: 16
                        x-kubernetes-list-type: map
                        x-kubernetes-list-map-keys: [mountPath]
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          required: [name, mountPath]
                          properties:
                            name: {type: string, maxLength: 63}
                            mountPath: {type: string, maxLength: 512, pattern: '^/'}
                  plaintext:
                    description: Decrypt everything.
                    type: object
              rotation:
                description: When to rotate. A generated key is replaced; any other key gets a fresh sweep.
                type: object
                properties:
                  trigger:
                    description: Any new value starts a rotation. Removing it does not.
                    type: string
                    maxLength: 253
                  every:
                    description: The age before which a key is replaced, as a whole number of m, h or d.
                    type: string
                    pattern: '^[1-9][0-9]{0,4}[mhd]$'
                  holdBefore:
                    description: Phases that wait for `planekeeper approve`, so that you can take a backup first.
                    type: array
                    maxItems: 3
                    x-kubernetes-list-type: set
                    items: {type: string, enum: [ReadOnlyDeploy, WritePromote, Retiring]}
                  hooks:
                    description: Before a phase, a Job is made from each CronJob and must succeed, once for each rotation.
                    type: array
                    maxItems: 8
                    x-kubernetes-list-type: map
                    x-kubernetes-list-map-keys: [before, cronJob]
                    items:
                      type: object
                      required: [before, cronJob]
                      properties:
                        before: {type: string, enum: [ReadOnlyDeploy, WritePromote, Migrating, Retiring]}
                        cronJob:
                          type: string
                          maxLength: 52
                          pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$'
                  window:
                    description: >-
                      A rotation starts only inside it, and goes on after it closes. Repairs, revocations and
                      sweeps that are owed do not wait.
                    type: object
                    required: [schedule, duration]
                    properties:
                      schedule:
                        description: When it opens, in cron's five fields.
                        type: string
                        minLength: 1
                        maxLength: 200
                      duration:
                        description: How long it stays open, such as 4h, 1h30m or 2d.
                        type: string
                        maxLength: 20
                        pattern: '^([0-9]{1,5}[smhd])+$'
                      timeZone:
                        description: The schedule's, such as Europe/Berlin.
                        type: string
                        default: UTC
                        maxLength: 64
              previousKeysLimit:
                description: How many earlier write keys stay readable, so that older etcd backups restore.
                type: integer
                minimum: 0
                maximum: 10
                default: 1
              keepKeys:
                description: >-
                  Names of keys that stay readable whatever previousKeysLimit says, and never age out of the
                  keyring.
                type: array
                maxItems: 32
                x-kubernetes-list-type: set
                items: {type: string, minLength: 1, maxLength: 253}
              revokedKeys:
                description: >-
                  Names of keys to rotate away from, sweep and drop whatever previousKeysLimit says. Their bytes
                  are then removed for good, and backups that need them no longer restore.
                type: array
                maxItems: 64
                x-kubernetes-list-type: set
                items: {type: string, minLength: 1, maxLength: 253}
              escrow:
                description: >-
                  Keeps the keys in the guest's etcd, sealed with age, so that each backup of it carries them.
                  A new key writes only once it is there.
                type: object
                properties:
                  recipients:
                    description: >-
                      Public keys: age1..., ssh-ed25519 or ssh-rsa. Defaults to the controller's
                      --escrow-recipient.
                    type: array
                    maxItems: 20
                    items:
                      type: string
                      maxLength: 1000
                      pattern: '^\s*(age1|ssh-)'
                  mode:
                    description: >-
                      Auto seals wherever there is a recipient and the guest's kubeconfig may. Required stalls
                      where that is not so.
                    type: string
                    enum: [Auto, Required, Disabled]
                    default: Auto
              datastore:
                description: The guest's etcd. With it, no key leaves the config until etcd holds nothing under it.
                type: object
                required: [endpoints]
                properties:
                  endpoints:
                    description: Client URLs, tried in order.
                    type: array
                    minItems: 1
                    maxItems: 9
                    items:
                      type: string
                      maxLength: 300
                      pattern: '^https?://([-._a-zA-Z0-9]+|\[[0-9a-fA-F:]+\]):[0-9]{1,5}/?$'
                  secretName:
                    description: A Secret with ca.crt, and with tls.crt and tls.key or username and password.
                    type: string
                    maxLength: 253
                    pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$'
                  prefix:
                    description: Defaults to the workload's --etcd-prefix, else /registry.
                    type: string
                    minLength: 1
                    maxLength: 253
                  erase:
                    description: >-
                      After each sweep, compact and defragment etcd, and check a snapshot, before Ready. This acts
                      on every tenant of a shared etcd.
                    type: boolean
                    default: false
              paused:
                description: When true, nothing is written but status.
                type: boolean
                default: false
          status:
            description: A projection of the keyring.
            type: object
            default: {observedGeneration: -1}
            properties:
              observedGeneration:
                description: The generation that this status describes.
                type: integer
                format: int64
              phase:
                description: Where the rotation stands.
                type: string
                enum: [Idle, ReadOnlyDeploy, WritePromote, Migrating, Retiring]
              activeKey:
                description: The key that stored objects were last moved to, or that was adopted.
                type: object
                properties:
                  provider: {type: string, description: 'secretbox, aescbc, aesgcm, kms, or identity for plaintext.'}
                  fingerprint: {type: string, description: Tells keys apart without revealing them.}
                  name: {type: string, description: The name in the config and in each stored value.}
              targetKey:
                description: The key that the rotation under way moves to.
                type: object
                properties:
                  provider: {type: string}
                  fingerprint: {type: string}
                  name: {type: string}
              previousKeys:
                description: Other keys still in the config. A KMS plugin listed here must keep running.
                type: array
                items:
                  type: object
                  properties:
                    provider: {type: string}
                    fingerprint: {type: string}
                    name: {type: string}
              resources:
                description: The key that each resource is written with. One that is not covered is in plaintext.
                type: array
                items:
                  type: object
                  properties:
                    resource: {type: string}
                    key:
                      type: object
                      properties:
                        provider: {type: string}
                        fingerprint: {type: string}
                        name: {type: string}
                    swept: {type: boolean, description: Whether a sweep has put every stored object under it.}
              lastRotationTime:
                description: When a new key last became the active one. A sweep under an unchanged key is not that.
                type: string
                format: date-time
              keyCreationTime:
                description: When the active key was made or first seen, or a new version of it was swept to. Its age counts from this.
                type: string
                format: date-time
              earlierVersionsNeededUntil:
                description: Since then every object is under the KMS key's present key_id. Only older backups need its earlier versions.
                type: string
                format: date-time
              nextRotationTime:
                description: When rotation.every next starts a rotation, rotation.window included.
                type: string
                format: date-time
              revokedKeys:
                description: Keys whose bytes have been removed from the keyring and from every config.
                type: array
                items:
                  type: object
                  properties:
                    provider: {type: string}
                    fingerprint: {type: string}
                    name: {type: string}
              datastore:
                description: What etcd's own bytes last showed.
                type: object
                properties:
                  checkedTime: {type: string, format: date-time, description: When its objects were last read.}
                  revision: {type: integer, format: int64, description: The revision that was read then.}
                  erasedTime:
                    description: When a snapshot was last found to hold nothing under an earlier key.
                    type: string
                    format: date-time
                  notes:
                    description: What was not seen, and what remains where.
                    type: array
                    items: {type: string}
              lastVerifiedTime:
                description: When a check of the idle guest last passed.
                type: string
                format: date-time
              checkedState:
                description: A digest of the spec, the pods and the config that the condition Verified is about.
                type: string
              progress:
                description: The sweep under way.
                type: object
                properties:
                  resource: {type: string}
                  done: {type: integer, format: int64}
                  total: {type: integer, format: int64}
              blockers:
                description: What the rotation is waiting for.
                type: array
                items:
                  type: object
                  required: [reason, message]
                  properties:
                    reason: {type: string}
                    message: {type: string}
                    since: {type: string, format: date-time}
                    approval:
                      description: Listing this token in the planekeeper.io/approve annotation lifts the blocker.
                      type: string
              vanishedPods:
                description: Pods that left without being seen to exit, and that wait for approval.
                type: array
                items:
                  type: object
                  required: [name, uid, node]
                  properties:
                    name: {type: string}
                    uid: {type: string}
                    node: {type: string}
              history:
                description: The last five rotations, newest first.
                type: array
                maxItems: 5
                items:
                  type: object
                  properties:
                    from:
                      type: object
                      properties:
                        provider: {type: string}
                        fingerprint: {type: string}
                        name: {type: string}
                    to:
                      type: object
                      properties:
                        provider: {type: string}
                        fingerprint: {type: string}
                        name: {type: string}
                    state: {type: string, enum: [ReadOnlyDeploy, WritePromote, Migrating, Completed, Interrupted]}
                    startedTime: {type: string, format: date-time}
                    completionTime: {type: string, format: date-time}
                    newVersion: {type: boolean, description: The KMS rotated the key in place.}
              conditions:
                description: Ready, Reconciling, Stalled, Verified, Escrowed and EtcdDataEncryptionUpToDate.
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys: [type]
                items:
                  type: object
                  required: [type, status, reason, message, lastTransitionTime]
                  properties:
                    type: {type: string}
                    status: {type: string, enum: ['True', 'False', Unknown]}
                    reason: {type: string}
                    message: {type: string}
                    lastTransitionTime: {type: string, format: date-time}
                    observedGeneration: {type: integer, format: int64}
