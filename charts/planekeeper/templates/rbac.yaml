{{- if .Values.rbac.create }}
{{- $name := include "planekeeper.globalName" . }}
{{- with include "planekeeper.clusterRules" . }}
{{ include "planekeeper.grant" (dict "root" $ "name" $name "rules" .) }}
{{- end }}
{{- $rules := include "planekeeper.namespacedRules" . }}
{{- range .Values.namespaces }}
{{ include "planekeeper.grant" (dict "root" $ "name" $name "namespace" . "rules" $rules) }}
{{- end }}
{{- if and .Values.namespaces (has "encryptionpolicyset" .Values.controllers) (not (has "default" .Values.namespaces)) }}
{{- /* A set is cluster-scoped, so its Events can only be in this namespace. */}}
{{- $rules = "- {apiGroups: [\"\"], resources: [events], verbs: [create, patch]}" }}
{{ include "planekeeper.grant" (dict "root" $ "name" $name "namespace" "default" "rules" $rules) }}
{{- end }}
{{- if .Values.leaderElection.enabled }}
{{- $name = printf "%s-leader-election" (include "planekeeper.fullname" .) }}
{{- $rules = "- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, patch]}" }}
{{ include "planekeeper.grant" (dict "root" $ "name" $name "namespace" .Release.Namespace "rules" $rules) }}
{{- end }}
{{- end }}
