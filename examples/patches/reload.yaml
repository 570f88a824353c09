# A JSON patch for the apiserver's workload, to go with ../policy-reload.yaml.
- op: add
  path: /spec/template/spec/volumes/-
  value: {name: encryption-config, secret: {secretName: encryption-config}}
- op: add
  path: /spec/template/spec/containers/0/volumeMounts/-
  value: {name: encryption-config, mountPath: /etc/kubernetes/encryption, readOnly: true}
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --encryption-provider-config=/etc/kubernetes/encryption/config.yaml
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --encryption-provider-config-automatic-reload=true
