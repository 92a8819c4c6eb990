{{- $v := .Values }}
{{- if or $v.service.enable $v.serviceMonitor.enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "gpustream.metadata" . | nindent 2 }}
  {{- with $v.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ $v.service.type }}
  selector:
    app.kubernetes.io/name: {{ include "gpustream.name" . }}
  ports: [{name: metrics, port: {{ $v.service.port }}, targetPort: metrics}]
{{- end }}
{{- with $v.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "gpustream.metadata" $ | nindent 2 }}
    {{- with .additionalLabels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ include "gpustream.name" $ }}
  endpoints:
    - port: metrics
      interval: {{ .interval }}
      {{- with .scrapeTimeout }}
      scrapeTimeout: {{ . }}
      {{- end }}
      honorLabels: {{ kindIs "bool" .honorLabels | ternary .honorLabels (ne $v.metrics.dialect "dcgm") }}
      relabelings:
        # A pod's address changes with each restart, and means nothing to whoever is paged.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        {{- range .relabelings }}
        - {{ toJson . }}
        {{- end }}
      metricRelabelings: {{ toJson .metricRelabelings }}
{{- end }}
{{- end }}
{{- if $v.prometheusRule.enabled }}
{{- $groups := (.Files.Get "files/agent-rules.yaml" | fromYaml).groups }}
{{- if $v.prometheusRule.faults }}
{{- $groups = concat $groups (.Files.Get "files/fault-rules.yaml" | fromYaml).groups }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gpustream.metadata" . | nindent 2 }}
    {{- with $v.prometheusRule.additionalLabels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    {{- toYaml $groups | replace "docs/guides/on-call.md" ($v.pipeline.onCallGuide | default "docs/guides/on-call.md") | nindent 4 }}
{{- end }}
