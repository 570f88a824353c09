{{- if .Values.prometheusRule.enabled }}
{{- $settings := .Values.prometheusRule }}
{{- $text := .Files.Get "files/alerts.yaml" }}
{{- range list "rotationStuckSeconds" "podTerminatingSeconds" "keyOverdueSeconds" }}
{{- $text = replace (printf "${%s}" .) (get $settings . | int | toString) $text }}
{{- end }}
{{- $group := fromYaml $text }}
{{- range $group.rules }}
{{- $section := printf "%s#%s" ($settings.runbookUrl | default "docs/runbooks.md") (lower .alert) }}
{{- $_ := set .annotations (empty $settings.runbookUrl | ternary "runbook" "runbook_url") $section }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "planekeeper.metadata" . | nindent 2 }}
    {{- with $settings.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
  {{- list $group | toYaml | nindent 2 }}
{{- end }}
