{{- if .Values.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ include "gpustream.namespace" . | quote }}
  labels: {pod-security.kubernetes.io/enforce: privileged}
{{- end }}
