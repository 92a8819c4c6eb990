{{- define "gpustream.agentPipeline" -}}
{{- $v := .Values -}}
{{- $isDcgm := eq $v.metrics.dialect "dcgm" -}}
{{- $source := deepCopy $v.pipeline.source -}}
{{- if $isDcgm -}}
{{- /* dcgm-exporter's default counters need these fields too. */ -}}
{{- $more := list "encoder_util_percent" "decoder_util_percent" "memory_reserved_bytes" "vgpu_licensed" "driver_version" "interconnect_bytes_per_second" "graphics_active_percent" "tensor_active_percent" "dram_active_percent" "pcie_tx_bytes_per_second" "pcie_rx_bytes_per_second" -}}
{{- $given := kindIs "slice" $source.fields | ternary $source.fields (list $source.fields) -}}
{{- $_ := set $source "fields" (concat $given $more | uniq) -}}
{{- end -}}
{{- with $v.pipeline.tags -}}
tags: {{ toJson . }}
{{ end -}}
{{- with $v.pipeline.onCallGuide -}}
on_call_guide: {{ toJson . }}
{{ end -}}
sources:
  - {{ toJson $source }}
  - type: kernel_log
  - type: rdma
  - type: jobs
    kubelet: /var/lib/kubelet/pod-resources/kubelet.sock
    pod_details: {{ $v.kubernetes.enablePodUID }}
    {{- if $v.kubernetes.enablePodLabels }}
    pod_labels: {{ $v.kubernetes.podLabelAllowlistRegex | default (list ".") | toJson }}
    {{- end }}
    dra: {{ $v.kubernetesDRA.enabled }}
transforms:
  - {{ merge (dict "type" "health") $v.pipeline.health | toJson }}
  - type: jobs
  {{- range $v.pipeline.transforms }}
  - {{ toJson . }}
  {{- end }}
sinks:
  - {type: stdout, records: [event, alert]}
  - type: prometheus
    listen: ":{{ $v.service.port }}"
    dialect: {{ toJson $v.metrics.dialect }}
    {{- if $isDcgm }}
    dcgm:
      pod_uid: {{ $v.kubernetes.enablePodUID }}
      {{- with $v.customMetrics }}
      rows: {{ regexFindAll "(?m)^[ \t]*[^#\\s].*$" . -1 | toJson }}
      {{- end }}
    {{- end }}
    # Any pod can scrape this port, so the host's processes and their users stay off it.
    transforms: [{type: filter, drop: {tags: {entity: process}}}]
  {{- if or $v.conditions.enabled $v.silenceWhenCordoned $v.nodeAnnotations.enabled }}
  - type: kubernetes
    conditions: {{ $v.conditions.enabled }}
    condition_severity: {{ toJson $v.conditions.severity }}
    silence_when_cordoned: {{ $v.silenceWhenCordoned }}
    annotations: {{ $v.nodeAnnotations.enabled }}
  {{- end }}
  {{- if $v.server.enabled }}
  - type: server
    url: http://{{ include "gpustream.name" . }}-server.{{ include "gpustream.namespace" . }}.svc:{{ $v.server.service.port }}
    token: ${GPUSTREAM_AGENT_TOKEN}
    proxy: none
  {{- end }}
  {{- range $v.pipeline.sinks }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "gpustream.serverPipeline" -}}
name: server
# A pod's own name would change with each restart.
host: {{ include "gpustream.name" . }}-server
state_dir: /var/lib/gpustream/server
{{- with .Values.pipeline.onCallGuide }}
on_call_guide: {{ toJson . }}
{{- end }}
sources:
  - type: server
    listen: ":9410"
    agent_token: ${GPUSTREAM_AGENT_TOKEN}
    user_token: ${GPUSTREAM_TOKEN}
sinks:
  - {type: stdout, records: [alert]}
  {{- range .Values.server.sinks }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
