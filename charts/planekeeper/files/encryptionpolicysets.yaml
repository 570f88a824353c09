apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: encryptionpolicysets.planekeeper.io
spec:
  group: planekeeper.io
  scope: Cluster
  names:
    kind: EncryptionPolicySet
    listKind: EncryptionPolicySetList
    plural: encryptionpolicysets
    singular: encryptionpolicyset
    shortNames:
    - encset
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Wave
      type: integer
      jsonPath: .status.wave.number
    - name: Workloads
      type: integer
      jsonPath: .status.counts.total
    - name: Updated
      type: integer
      jsonPath: .status.counts.updated
    - name: Stalled
      type: integer
      jsonPath: .status.counts.stalled
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: One EncryptionPolicy for each workload that the selectors match, written in waves. Whoever may edit a
          set can add containers to the apiservers of every namespace that the controller watches.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 63
          spec:
            description: Which workloads, what policy, and how fast.
            type: object
            required:
            - workloadSelector
            - template
            properties:
              namespaceSelector:
                description: By the namespaces' labels. Omitted, it is every namespace.
                type: object
                properties:
                  matchLabels:
                    type: object
                    maxProperties: 32
                    additionalProperties:
                      type: string
                      maxLength: 63
                  matchExpressions:
                    type: array
                    maxItems: 32
                    items:
                      type: object
                      required:
                      - key
                      - operator
                      x-kubernetes-validations:
                      - rule: (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)
                        message: In and NotIn need values, and Exists and DoesNotExist take none
                      properties:
                        key:
                          type: string
                          minLength: 1
                          maxLength: 317
                        operator:
                          type: string
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                        values:
                          type: array
                          maxItems: 1024
                          items:
                            type: string
                            maxLength: 63
              workloadSelector:
                description: By the labels of the Deployments and StatefulSets themselves, not of their pods.
                type: object
                x-kubernetes-validations:
                - rule: (has(self.matchLabels) && size(self.matchLabels) > 0) || (has(self.matchExpressions) && size(self.matchExpressions)
                    > 0)
                  message: an empty selector would match workloads that are no apiservers
                properties:
                  matchLabels:
                    type: object
                    maxProperties: 32
                    additionalProperties:
                      type: string
                      maxLength: 63
                  matchExpressions:
                    type: array
                    maxItems: 32
                    items:
                      type: object
                      required:
                      - key
                      - operator
                      x-kubernetes-validations:
                      - rule: (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)
                        message: In and NotIn need values, and Exists and DoesNotExist take none
                      properties:
                        key:
                          type: string
                          minLength: 1
                          maxLength: 317
                        operator:
                          type: string
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                        values:
                          type: array
                          maxItems: 1024
                          items:
                            type: string
                            maxLength: 63
              template:
                description: In its strings, $(NAME) and $(NAMESPACE) stand for the workload's, and $(NAME#kmc-) for its name
                  less that prefix. $$(NAME) gives the text $(NAME).
                type: object
                required:
                - spec
                properties:
                  metadata:
                    type: object
                    properties:
                      labels:
                        description: For each policy.
                        type: object
                        maxProperties: 32
                        additionalProperties:
                          type: string
                          maxLength: 63
                  spec:
                    description: A policy's, without apiServer.kind and name.
                    type: object
                    required:
                    - apiServer
                    - key
                    properties:
                      apiServer:
                        description: The workload that runs kube-apiserver, and how to reach it.
                        type: object
                        required:
                        - kubeconfig
                        properties:
                          container:
                            description: The container that runs kube-apiserver.
                            type: string
                            default: kube-apiserver
                            maxLength: 63
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
                          port:
                            description: The port that each pod serves on. Defaults to the container's --secure-port, else
                              its first port, else 6443.
                            type: integer
                            minimum: 1
                            maximum: 65535
                          attestation:
                            description: Auto asks each pod, at its own IP, which config it has loaded. Choose Disabled only
                              where pod IPs cannot be reached.
                            type: string
                            enum:
                            - Auto
                            - Disabled
                            default: Auto
                          canary:
                            description: Whether to test keys and notice restores with small objects of our own in the guest.
                              Auto does so where the kubeconfig may; Required stalls where it may not.
                            type: string
                            enum:
                            - Auto
                            - Required
                            - Disabled
                            default: Auto
                          etcdQuota:
                            description: The --quota-backend-bytes of the guest's etcd, such as 8Gi, which a sweep stays clear
                              of. Defaults to 2Gi. What the datastore reports comes first.
                            type: string
                            maxLength: 17
                            pattern: ^[1-9][0-9]{0,14}([MGT]i?)?$|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
                          kubeconfig:
                            description: A kubeconfig for the guest cluster, with an embedded CA and an embedded token or
                              client certificate. A StaticPod needs none, as its guest is this cluster.
                            type: object
                            required:
                            - secretName
                            properties:
                              secretName:
                                description: The Secret that holds it.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
                              dataKey:
                                description: Its key in the Secret's data.
                                type: string
                                default: kubeconfig
                                maxLength: 253
                                pattern: ^[-._a-zA-Z0-9]+$|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
                              tlsSecretName:
                                description: A kubernetes.io/tls Secret whose ca.crt, tls.crt and tls.key stand in for the
                                  files that the kubeconfig names.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
                              server:
                                description: Replaces the kubeconfig's server.
                                type: string
                                maxLength: 512
                                pattern: ^https://\S+$|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
                              tlsServerName:
                                description: The name to verify the serving certificate against. Defaults to the server's.
                                type: string
                                maxLength: 253
                                pattern: ^[-._:a-zA-Z0-9]+$|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
                      delivery:
                        description: How a config reaches the apiservers. Immutable; a re-created policy goes on from the
                          keyring.
                        type: object
                        default:
                          mode: Rollout
                        properties:
                          mode:
                            description: Rollout patches the pod template. Reload edits one Secret that you mount, and before
                              Kubernetes 1.34 needs the canary.
                            type: string
                            enum:
                            - Rollout
                            - Reload
                            default: Rollout
                          reload:
                            description: Where the apiserver reloads its config from.
                            type: object
                            properties:
                              secretName:
                                description: The Secret's name. It is created if it is missing and no config is in use.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
                              dataKey:
                                description: The config's key in the Secret's data.
                                type: string
                                default: config.yaml
                                maxLength: 253
                                pattern: ^[-._a-zA-Z0-9]+$|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
                            required:
                            - secretName
                        x-kubernetes-validations:
                        - rule: has(self.reload) == (self.mode == 'Reload')
                          message: reload must be set when mode is Reload, and only then
                      resources:
                        description: 'What to encrypt, in EncryptionConfiguration syntax: secrets, widgets.example.com, *.example.com,
                          *. or *.*. Omitted, it is what is encrypted already, else secrets.'
                        type: array
                        minItems: 1
                        maxItems: 64
                        x-kubernetes-list-type: set
                        items:
                          type: string
                          maxLength: 317
                          pattern: ^(\*\.\*|\*\.|[a-z][-a-z0-9]*|(\*|[a-z][-a-z0-9]*)(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)+)$|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
                          x-kubernetes-validations:
                          - rule: '!self.endsWith(''.events.k8s.io'')'
                            message: use `events`; both event APIs share one storage
                          - rule: '!self.endsWith(''.extensions'')'
                            message: the extensions group no longer exists
                          - rule: '!(self in [''apiserveripinfo'', ''serviceipallocations'', ''servicenodeportallocations''])'
                            message: a resource with no REST API cannot be encrypted
                      key:
                        description: The key to write with. Set exactly one field.
                        type: object
                        properties:
                          generated:
                            description: A random key, made by the controller and kept in the keyring.
                            type: object
                            properties:
                              cipher:
                                description: An aesgcm key must be rotated before about 200,000 writes.
                                type: string
                                enum:
                                - secretbox
                                - aescbc
                                - aesgcm
                                default: secretbox
                          secretRef:
                            description: Your own key. It is copied into the keyring, so editing the Secret is a rotation.
                            type: object
                            required:
                            - name
                            properties:
                              name:
                                description: The Secret that holds the key.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
                              dataKey:
                                description: Its key in the Secret's data. The value is raw bytes, 32 of them (for AES also
                                  16 or 24).
                                type: string
                                default: key
                                maxLength: 253
                                pattern: ^[-._a-zA-Z0-9]+$|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
                              cipher:
                                description: An aesgcm key must be rotated before about 200,000 writes.
                                type: string
                                enum:
                                - secretbox
                                - aescbc
                                - aesgcm
                                default: secretbox
                          kms:
                            description: A KMS v2 plugin.
                            type: object
                            required:
                            - name
                            - endpoint
                            properties:
                              name:
                                description: The key's identity, stored with every object. A new name is a rotation. Any other
                                  change must reach the same key, and is tried first or needs approval.
                                type: string
                                maxLength: 200
                                pattern: ^[-._a-zA-Z0-9]+$|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
                              endpoint:
                                description: The plugin's socket, as the apiserver's container sees it.
                                type: string
                                maxLength: 115
                                pattern: ^unix:///\S+$|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
                              timeout:
                                description: How long the apiserver waits for the plugin.
                                type: string
                                default: 3s
                                maxLength: 32
                                pattern: ^([0-9]{1,6}(\.[0-9]+)?(ms|s|m))+$|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
                                x-kubernetes-validations:
                                - rule: duration(self) > duration('0s')
                                  message: timeout must be positive
                              sidecars:
                                description: Containers to add to the apiserver's pods for as long as this key is in the config.
                                  Two keys in one config need different container names and sockets. Each is a native sidecar,
                                  which outlives the apiserver, unless its restartPolicy is "".
                                type: array
                                maxItems: 8
                                x-kubernetes-list-type: map
                                x-kubernetes-list-map-keys:
                                - name
                                items:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  required:
                                  - name
                                  - image
                                  properties:
                                    name:
                                      type: string
                                      maxLength: 63
                                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
                                    image:
                                      type: string
                                      minLength: 1
                              volumes:
                                description: Volumes to add to the apiserver's pods.
                                type: array
                                maxItems: 16
                                x-kubernetes-list-type: map
                                x-kubernetes-list-map-keys:
                                - name
                                items:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  required:
                                  - name
                                  properties:
                                    name:
                                      type: string
                                      maxLength: 63
                                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
                              volumeMounts:
                                description: Mounts to add to the apiserver's container.
                                type: array
                                maxItems: 16
                                x-kubernetes-list-type: map
                                x-kubernetes-list-map-keys:
                                - mountPath
                                items:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  required:
                                  - name
                                  - mountPath
                                  properties:
                                    name:
                                      type: string
                                      maxLength: 63
                                    mountPath:
                                      type: string
                                      maxLength: 512
                                      pattern: ^/|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
                          plaintext:
                            description: Decrypt everything.
                            type: object
                        x-kubernetes-validations:
                        - rule: '[has(self.generated), has(self.secretRef), has(self.kms), has(self.plaintext)].exists_one(x,
                            x)'
                          message: set exactly one of generated, secretRef, kms and plaintext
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
                            pattern: ^[1-9][0-9]{0,4}[mhd]$|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
                          holdBefore:
                            description: Phases that wait for `planekeeper approve`, so that you can take a backup first.
                            type: array
                            maxItems: 3
                            x-kubernetes-list-type: set
                            items:
                              type: string
                              enum:
                              - ReadOnlyDeploy
                              - WritePromote
                              - Retiring
                          hooks:
                            description: Before a phase, a Job is made from each CronJob and must succeed, once for each rotation.
                            type: array
                            maxItems: 8
                            x-kubernetes-list-type: map
                            x-kubernetes-list-map-keys:
                            - before
                            - cronJob
                            items:
                              type: object
                              required:
                              - before
                              - cronJob
                              properties:
                                before:
                                  type: string
                                  enum:
                                  - ReadOnlyDeploy
                                  - WritePromote
                                  - Migrating
                                  - Retiring
                                cronJob:
                                  type: string
                                  maxLength: 52
                                  pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
                          window:
                            description: A rotation starts only inside it, and goes on after it closes. Repairs, revocations
                              and sweeps that are owed do not wait.
                            type: object
                            required:
                            - schedule
                            - duration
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
                                pattern: ^([0-9]{1,5}[smhd])+$|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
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
                        description: Names of keys that stay readable whatever previousKeysLimit says, and never age out of
                          the keyring.
                        type: array
                        maxItems: 32
                        x-kubernetes-list-type: set
                        items:
                          type: string
                          minLength: 1
                          maxLength: 253
                      revokedKeys:
                        description: Names of keys to rotate away from, sweep and drop whatever previousKeysLimit says. Their
                          bytes are then removed for good, and backups that need them no longer restore.
                        type: array
                        maxItems: 64
                        x-kubernetes-list-type: set
                        items:
                          type: string
                          minLength: 1
                          maxLength: 253
                      escrow:
                        description: Keeps the keys in the guest's etcd, sealed with age, so that each backup of it carries
                          them. A new key writes only once it is there.
                        type: object
                        properties:
                          recipients:
                            description: 'Public keys: age1..., ssh-ed25519 or ssh-rsa. Defaults to the controller''s --escrow-recipient.'
                            type: array
                            maxItems: 20
                            items:
                              type: string
                              maxLength: 1000
                              pattern: ^\s*(age1|ssh-)|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
                          mode:
                            description: Auto seals wherever there is a recipient and the guest's kubeconfig may. Required
                              stalls where that is not so.
                            type: string
                            enum:
                            - Auto
                            - Required
                            - Disabled
                            default: Auto
                      datastore:
                        description: The guest's etcd. With it, no key leaves the config until etcd holds nothing under it.
                        type: object
                        required:
                        - endpoints
                        properties:
                          endpoints:
                            description: Client URLs, tried in order.
                            type: array
                            minItems: 1
                            maxItems: 9
                            items:
                              type: string
                              maxLength: 300
                              pattern: ^https?://([-._a-zA-Z0-9]+|\[[0-9a-fA-F:]+\]):[0-9]{1,5}/?$|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
                          secretName:
                            description: A Secret with ca.crt, and with tls.crt and tls.key or username and password.
                            type: string
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$|\$\((NAME|NAMESPACE)(#[a-z0-9.-]+)?\)
                          prefix:
                            description: Defaults to the workload's --etcd-prefix, else /registry.
                            type: string
                            minLength: 1
                            maxLength: 253
                          erase:
                            description: After each sweep, compact and defragment etcd, and check a snapshot, before Ready.
                              This acts on every tenant of a shared etcd.
                            type: boolean
                            default: false
                      paused:
                        description: When true, nothing is written but status.
                        type: boolean
                        default: false
                    x-kubernetes-validations:
                    - rule: self.delivery.mode != 'Reload' || self.apiServer.attestation != 'Disabled'
                      message: Reload delivery needs attestation, as nothing else shows which config a pod has loaded
                    - rule: self.delivery.mode != 'Reload' || !has(self.key.kms) || ((!has(self.key.kms.sidecars) || size(self.key.kms.sidecars)
                        == 0) && (!has(self.key.kms.volumes) || size(self.key.kms.volumes) == 0) && (!has(self.key.kms.volumeMounts)
                        || size(self.key.kms.volumeMounts) == 0))
                      message: Reload delivery never touches the workload, so it cannot add sidecars, volumes or volumeMounts
                    - rule: '!has(self.keepKeys) || !has(self.revokedKeys) || !self.keepKeys.exists(k, k in self.revokedKeys)'
                      message: a key cannot be in both keepKeys and revokedKeys
              waves:
                description: How many workloads have a change after each wave, as a number or a percentage, rounded up. Those
                  that are left over make a last wave.
                type: array
                default:
                - 1
                - 10%
                - 100%
                minItems: 1
                maxItems: 32
                items:
                  x-kubernetes-int-or-string: true
                  minimum: 1
                  maxLength: 4
                  pattern: ^([1-9][0-9]?|100)%$
              soak:
                description: How long a wave must stay Ready, and not Verified=False, before the next. Such as 1h30m.
                type: string
                default: 0m
                maxLength: 20
                pattern: ^([0-9]{1,5}[smhd]){1,3}$
              maxStalled:
                description: More stalled policies than this halt the waves.
                type: integer
                minimum: 0
                default: 0
          status:
            description: How far the template has come.
            type: object
            default:
              observedGeneration: -1
            properties:
              observedGeneration:
                description: The generation that this status describes.
                type: integer
                format: int64
              revision:
                description: A hash of the template.
                type: string
              settledRevision:
                description: The last revision that went through all its waves.
                type: string
              namespaces:
                description: The only ones that the controller watches. Absent if it watches all.
                type: array
                items:
                  type: string
              triggers:
                description: Hashes of the template's latest triggers. One that comes back starts no rotation.
                type: array
                items:
                  type: string
              wave:
                description: The latest wave that was opened for this revision.
                type: object
                required:
                - number
                - count
                - size
                properties:
                  number:
                    type: integer
                    description: From 1.
                  count:
                    type: integer
                    description: How many waves there are. Those of one size count once.
                  size:
                    type: integer
                    description: How many workloads may have the revision by now.
                  readySince:
                    type: string
                    format: date-time
                    description: When its soak began.
              counts:
                type: object
                properties:
                  total:
                    type: integer
                    description: Workloads that match, less those skipped.
                  updated:
                    type: integer
                    description: Those of them that the waves have reached.
                  ready:
                    type: integer
                    description: Updated, Ready and not Verified=False.
                  held:
                    type: integer
                    description: Updated, and paused, scaled to zero or waiting for approval or a window.
                  stalled:
                    type: integer
                    description: Updated, and Stalled, Verified=False, rejected or edited.
                  skipped:
                    type: integer
                    description: Workloads that match but are left alone.
              holdups:
                description: The first few tenants that hold the wave up, the stalled ones first.
                type: array
                items:
                  type: object
                  required:
                  - namespace
                  - name
                  - reason
                  - message
                  properties:
                    namespace:
                      type: string
                    name:
                      type: string
                    reason:
                      type: string
                    message:
                      type: string
              skipped:
                description: The first few workloads that match but are left alone.
                type: array
                items:
                  type: object
                  required:
                  - namespace
                  - name
                  - reason
                  - message
                  properties:
                    namespace:
                      type: string
                    name:
                      type: string
                    reason:
                      type: string
                    message:
                      type: string
              conditions:
                description: Ready, Reconciling and Stalled.
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
                items:
                  type: object
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  properties:
                    type:
                      type: string
                    status:
                      type: string
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                    reason:
                      type: string
                    message:
                      type: string
                    lastTransitionTime:
                      type: string
                      format: date-time
                    observedGeneration:
                      type: integer
                      format: int64
