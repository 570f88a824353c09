{{- /* A template, because Helm never upgrades what is in crds/. Kept, because deleting a CRD deletes every policy. */}}
{{- if .Values.crds.install }}
{{- $ours := dict "metadata" (dict "annotations" (dict "helm.sh/resource-policy" "keep")) }}
{{ .Files.Get "files/encryptionpolicies.yaml" | fromYaml | merge $ours | toYaml }}
{{- if has "encryptionpolicyset" .Values.controllers }}
{{- $ours = dict "metadata" (dict "annotations" (dict "helm.sh/resource-policy" "keep")) }}
---
{{ .Files.Get "files/encryptionpolicysets.yaml" | fromYaml | merge $ours | toYaml }}
{{- end }}
{{- end }}
