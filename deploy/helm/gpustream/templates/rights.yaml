{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpustream.metadata" . | nindent 2 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{- end }}
{{- $rules := include "gpustream.rules" . | trim }}
{{- if and $rules .Values.kubernetes.rbac.create }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "gpustream.name" . }}
  labels:
    {{- include "gpustream.labels" . | nindent 4 }}
rules:
  {{- $rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "gpustream.name" . }}
  labels:
    {{- include "gpustream.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "gpustream.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "gpustream.serviceAccount" . }}
    namespace: {{ include "gpustream.namespace" . | quote }}
{{- end }}
{{- if and .Values.resourceQuota.create (hasPrefix "system-" (.Values.priorityClassName | default "")) }}
---
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "gpustream.metadata" . | nindent 2 }}
spec:
  hard: {pods: "100000"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ .Values.priorityClassName }}]}
{{- end }}
