image:
  # No image is published: build the Dockerfile, push it, and name it here.
  repository: planekeeper
  tag: ""  # the chart's appVersion if empty
  digest: ""  # wins over the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Any of encryptionpolicy, encryptionpolicyset, hostedcontrolplane, secretproviderclass and kubevirt.
# RBAC follows this list.
controllers: [encryptionpolicy]
# Watch only these namespaces, with a Role in each in place of the ClusterRole. They must exist.
namespaces: []
# Reconcile only the objects with these labels, such as "shard=a".
watchLabelSelector: ""

# Seals each guest's keys into its own etcd, so that every backup carries them: see docs/escrow.md.
escrow:
  # If false, only a policy that names recipients of its own is escrowed.
  enabled: true
  # Public keys: age1..., ssh-ed25519 or ssh-rsa. One is needed; `planekeeper keyring keygen -f FILE` makes it.
  recipients: []

replicaCount: 2
leaderElection:
  enabled: true
  id: ""  # the Lease's name; if empty, it follows from controllers, namespaces and watchLabelSelector
  leaseDuration: 15s
  renewDeadline: 10s
  retryPeriod: 2s

workers: 32
reconcileTimeout: 60s
maxConcurrentRotations: 20
sweep:
  concurrency: 64  # an upper bound for each guest; a sweep finds its own level below it
  totalConcurrency: 128
keyIdPollInterval: 5m
verifyInterval: 10m

log:
  level: info
  format: json

# Encrypt this cluster itself, if kubeadm runs its apiservers: see docs/static-pods.md.
staticPods:
  # Runs an agent on each control-plane node, in kube-system, and lets the controller sweep this cluster.
  enabled: false
  # The policy's delivery.reload.hostPath. The agent may write to its folder, so keep nothing else there.
  hostPath: /etc/kubernetes/encryption/config.yaml
  # What the controller may list and patch, in a policy's syntax. Name all that is or has been encrypted.
  resources: [secrets]
  agent:
    resources:
      requests:
        cpu: 10m
        memory: 64Mi
      limits:
        memory: 192Mi
    # Root owns the folder. With SELinux, add seLinuxOptions with a type that may write to it.
    podSecurityContext:
      runAsUser: 0
      runAsGroup: 0
      seccompProfile:
        type: RuntimeDefault

hostedControlPlane:
  azureKmsImage: ""
  awsKmsImage: ""
  ibmcloudKmsImage: ""
  tokenMinterImage: ""
azure:
  managedService: ""  # MANAGED_SERVICE
  keyVaultUserClientId: ""  # ARO_HCP_KEY_VAULT_USER_CLIENT_ID

crds:
  # Only one release in a cluster can own the CRD. Set this to false in the others.
  install: true
rbac:
  create: true
  # Secrets and writes only in the namespaces that bind the tenant role: see docs/install.md.
  perTenant: false
serviceAccount:
  create: true
  name: ""
  annotations: {}

ports:
  metrics: 8080
  health: 8081

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  # The rules cover every shard, so one release is enough.
  enabled: false
  labels: {}
  # Where you keep a copy of docs/runbooks.md. Each alert links to its section.
  runbookUrl: ""
  rotationStuckSeconds: 3600
  podTerminatingSeconds: 900
  keyOverdueSeconds: 86400
dashboard:
  # A ConfigMap for Grafana's dashboard sidecar.
  enabled: false
  labels:
    grafana_dashboard: "1"
networkPolicy:
  enabled: false
  # Peers that may scrape /metrics. Empty means any.
  metricsFrom: []
  # Egress rules. Empty leaves egress open. They must allow DNS, this cluster's apiserver and every guest's pods.
  egress: []
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

resources:
  requests:
    cpu: 100m
    memory: 160Mi
  limits:
    memory: 512Mi
# Except on OpenShift, runAsUser and runAsGroup are 65532 unless you set runAsUser here.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

nameOverride: ""
fullnameOverride: ""
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# If empty, the replicas are spread across nodes where there is more than one.
topologySpreadConstraints: []
extraArgs: []
extraEnv: []
