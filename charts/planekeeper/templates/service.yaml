apiVersion: v1
kind: Service
metadata:
  {{- include "planekeeper.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "planekeeper.selectorLabels" . | nindent 4 }}
  ports:
  - {name: metrics, port: {{ .Values.ports.metrics }}, targetPort: metrics}
