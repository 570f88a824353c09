{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "planekeeper.metadata" . | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "planekeeper.selectorLabels" . | nindent 6 }}
  endpoints:
  - port: metrics
    interval: {{ .Values.serviceMonitor.interval }}
    {{- /* `namespace` must stay the object's, not become this pod's. */}}
    honorLabels: true
    {{- /* Other controllers export the same conventional names. The rules and the dashboard pick ours by job. */}}
    relabelings:
    - {action: replace, targetLabel: job, replacement: planekeeper}
{{- end }}
