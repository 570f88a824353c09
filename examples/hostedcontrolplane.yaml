# Encrypts the sandbox's guest with an Azure Key Vault key, which the sandbox's own plugin stands in for.
# docs/hostedcontrolplanes.md walks through it.
apiVersion: v1
kind: Secret
metadata:
  name: azure-kms-config
  namespace: tenant-a
stringData:
  cloud.conf: "{}"
---
apiVersion: hypershift.openshift.io/v1beta1
kind: HostedControlPlane
metadata:
  name: main
  namespace: tenant-a
  labels:
    planekeeper.io/mode: manage
spec:
  secretEncryption:
    type: kms
    kms:
      provider: Azure
      azure:
        activeKey: {keyVaultName: contoso, keyName: etcd, keyVersion: "1"}
        kms: {credentialsSecretName: kms, objectEncoding: utf-8}
  # HyperShift's CRD requires the rest. Planekeeper does not use it.
  platform: {type: None}
  releaseImage: registry.invalid/release:1
  infraID: contoso
  issuerURL: https://kubernetes.default.svc
  dns: {baseDomain: contoso.invalid}
  pullSecret: {name: pull}
  sshKey: {name: ssh}
  etcd: {managementType: Managed, managed: {storage: {type: PersistentVolume}}}
  services:
  - {service: APIServer, servicePublishingStrategy: {type: LoadBalancer}}
  - {service: Ignition, servicePublishingStrategy: {type: Route}}
  - {service: Konnectivity, servicePublishingStrategy: {type: Route}}
  - {service: OAuthServer, servicePublishingStrategy: {type: Route}}
