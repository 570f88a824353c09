{{- define "planekeeper.name" -}}
{{ .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "planekeeper.fullname" -}}
{{- $name := include "planekeeper.name" . -}}
{{- $full := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) -}}
{{ .Values.fullnameOverride | default $full | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* For objects outside the release's namespace, where releases of one name would collide. */}}
{{- define "planekeeper.globalName" -}}
{{ include "planekeeper.fullname" . }}:{{ .Release.Namespace }}
{{- end }}

{{- define "planekeeper.serviceAccountName" -}}
{{- if .Values.serviceAccount.create -}}
{{ .Values.serviceAccount.name | default (include "planekeeper.fullname" .) }}
{{- else -}}
{{ required "serviceAccount.name is needed when serviceAccount.create is false" .Values.serviceAccount.name }}
{{- end }}
{{- end }}

{{- define "planekeeper.selectorLabels" -}}
app.kubernetes.io/name: {{ include "planekeeper.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "planekeeper.labels" -}}
{{ include "planekeeper.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "planekeeper.metadata" -}}
name: {{ include "planekeeper.fullname" . | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "planekeeper.labels" . | nindent 2 }}
{{- end }}

{{- define "planekeeper.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end }}
{{- end }}

{{/* OpenShift assigns the ids itself, and a value of the user's always wins. */}}
{{- define "planekeeper.podSecurityContext" -}}
{{- $context := deepCopy (.Values.podSecurityContext | default dict) -}}
{{- if not (or (.Capabilities.APIVersions.Has "security.openshift.io/v1") (hasKey $context "runAsUser")) -}}
{{- $_ := set $context "runAsUser" 65532 -}}
{{- if not (hasKey $context "runAsGroup") }}{{ $_ = set $context "runAsGroup" 65532 }}{{ end -}}
{{- end -}}
{{ toYaml $context }}
{{- end }}
