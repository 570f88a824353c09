# An ARO HCP control plane with made-up ids, and a placeholder for its network operator.
# docs/secret-provider-classes.md walks through it in the sandbox.
apiVersion: v1
kind: Namespace
metadata:
  name: contoso
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cluster-network-operator
  namespace: contoso
spec:
  replicas: 0
  selector:
    matchLabels: {app: cluster-network-operator}
  template:
    metadata:
      labels: {app: cluster-network-operator}
    spec:
      containers:
        - name: cluster-network-operator
          image: registry.invalid/cluster-network-operator
          env:
            - {name: HYPERSHIFT, value: "true"}
---
apiVersion: hypershift.openshift.io/v1beta1
kind: HostedControlPlane
metadata:
  name: contoso
  namespace: contoso
  labels:
    planekeeper.io/mode: manage
spec:
  platform:
    type: Azure
    azure:
      azureAuthenticationConfig:
        azureAuthenticationConfigType: ManagedIdentities
        managedIdentities:
          controlPlane:
            managedIdentitiesKeyVault:
              name: contoso-identities
              tenantID: 11111111-2222-3333-4444-555555555502
            network: {credentialsSecretName: contoso-network, objectEncoding: utf-8}
            ingress: {credentialsSecretName: contoso-ingress, objectEncoding: utf-8}
            cloudProvider: {credentialsSecretName: contoso-cloud-provider, objectEncoding: utf-8}
            controlPlaneOperator: {credentialsSecretName: contoso-cpo, objectEncoding: utf-8}
            disk: {credentialsSecretName: contoso-disk, objectEncoding: utf-8}
            file: {credentialsSecretName: contoso-file, objectEncoding: utf-8}
            imageRegistry: {credentialsSecretName: contoso-registry, objectEncoding: utf-8}
            nodePoolManagement: {credentialsSecretName: contoso-nodepools, objectEncoding: utf-8}
          # Planekeeper reads nothing from here on, but HyperShift's CRD requires it.
          dataPlane:
            diskMSIClientID: 11111111-2222-3333-4444-555555555503
            fileMSIClientID: 11111111-2222-3333-4444-555555555504
            imageRegistryMSIClientID: 11111111-2222-3333-4444-555555555505
      location: westeurope
      resourceGroup: contoso
      subscriptionID: 11111111-2222-3333-4444-555555555501
      tenantID: 11111111-2222-3333-4444-555555555502
      vnetID: /subscriptions/11111111-2222-3333-4444-555555555501/resourceGroups/contoso/providers/Microsoft.Network/virtualNetworks/main
      subnetID: /subscriptions/11111111-2222-3333-4444-555555555501/resourceGroups/contoso/providers/Microsoft.Network/virtualNetworks/main/subnets/nodes
      securityGroupID: /subscriptions/11111111-2222-3333-4444-555555555501/resourceGroups/contoso/providers/Microsoft.Network/networkSecurityGroups/nodes
  infraID: contoso
  releaseImage: registry.invalid/ocp-release
  issuerURL: https://issuer.contoso.invalid
  dns: {baseDomain: contoso.invalid}
  pullSecret: {name: pull}
  sshKey: {name: ssh}
  etcd:
    managementType: Managed
    managed:
      storage: {type: PersistentVolume}
  services:
    - {service: APIServer, servicePublishingStrategy: {type: Route}}
    - {service: Ignition, servicePublishingStrategy: {type: Route}}
    - {service: Konnectivity, servicePublishingStrategy: {type: Route}}
    - {service: OAuthServer, servicePublishingStrategy: {type: Route}}
