{{- define "gpustream.name" -}}
{{- $name := .Values.nameOverride | default .Chart.Name -}}
{{- $full := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) -}}
{{- .Values.fullnameOverride | default $full | trunc 56 | trimSuffix "-" -}}
{{- end }}

{{- define "gpustream.namespace" -}}
{{- .Values.namespaceOverride | default .Release.Namespace -}}
{{- end }}

{{- define "gpustream.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (ternary (include "gpustream.name" .) "default" .Values.serviceAccount.create) -}}
{{- end }}

{{- define "gpustream.image" -}}
{{- printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote -}}
{{- end }}

{{- define "gpustream.labels" -}}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/part-of: gpustream
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* These are the name, namespace and labels of one of the agent's objects. */}}
{{- define "gpustream.metadata" -}}
name: {{ include "gpustream.name" . }}
namespace: {{ include "gpustream.namespace" . | quote }}
labels:
  app.kubernetes.io/name: {{ include "gpustream.name" . }}
  {{- include "gpustream.labels" . | nindent 2 }}
{{- end }}

{{- define "gpustream.serverMetadata" -}}
name: {{ include "gpustream.name" . }}-server
namespace: {{ include "gpustream.namespace" . | quote }}
labels:
  app.kubernetes.io/name: {{ include "gpustream.name" . }}-server
  {{- include "gpustream.labels" . | nindent 2 }}
{{- end }}

{{- define "gpustream.serverSecret" -}}
{{- .Values.server.existingSecret | default (printf "%s-server" (include "gpustream.name" .)) -}}
{{- end }}

{{/* These are the rights that the chosen features need. With none, the pod gets no token. */}}
{{- define "gpustream.rules" -}}
{{- $v := .Values }}
{{- if or $v.conditions.enabled $v.silenceWhenCordoned $v.nodeAnnotations.enabled }}
- {apiGroups: [""], resources: [nodes], verbs: [get]}
{{- end }}
{{- if $v.conditions.enabled }}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- end }}
{{- if $v.nodeAnnotations.enabled }}
- {apiGroups: [""], resources: [nodes], verbs: [patch]}
{{- end }}
{{- if or $v.kubernetes.enablePodUID $v.kubernetes.enablePodLabels }}
- {apiGroups: [""], resources: [pods], verbs: [get]}
{{- end }}
{{- if $v.kubernetesDRA.enabled }}
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list]}
{{- end }}
{{- end }}

{{/*
NVIDIA's operator frees a node for a driver upgrade or a change of MIG mode only by changing labels,
and the agent holds the driver open. From 26.7 it has a label for such clients. Before that, the
device plugin's label shows the pause.
*/}}
{{- define "gpustream.affinity" -}}
{{- $affinity := deepCopy .Values.affinity -}}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" -}}
{{- $chosen := dig "nodeAffinity" $required "nodeSelectorTerms" list $affinity -}}
{{- $terms := list -}}
{{- if and (not $chosen) .Values.nodeSelector -}}
  {{- $chosen = list dict -}}
{{- else if not $chosen -}}
  {{- $chosen = list (dict "matchExpressions" (list (dict "key" "nvidia.com/gpu.present" "operator" "In" "values" (list "true")))) -}}
  {{- $terms = list (dict "matchExpressions" (list (dict "key" "feature.node.kubernetes.io/amd-gpu" "operator" "Exists"))) -}}
{{- end -}}
{{- $notPaused := dict "key" "nvidia.com/gpu.deploy.device-plugin" "operator" "NotIn" "values" (list "paused-for-driver-upgrade" "paused-for-mig-change") -}}
{{- range $term := $chosen -}}
  {{- range $client := list (dict "operator" "In" "values" (list "true")) (dict "operator" "DoesNotExist") -}}
    {{- $tests := concat ($term.matchExpressions | default list) (list (set $client "key" "nvidia.com/gpu.deploy.client") $notPaused) -}}
    {{- $terms = append $terms (set (deepCopy $term) "matchExpressions" $tests) -}}
  {{- end -}}
{{- end -}}
{{- $ofNodes := set ($affinity.nodeAffinity | default dict) $required (dict "nodeSelectorTerms" $terms) -}}
{{- set $affinity "nodeAffinity" $ofNodes | toYaml -}}
{{- end }}

{{/* This refuses the values that would otherwise be ignored, or stop every pod from starting. */}}
{{- define "gpustream.check" -}}
{{- $v := .Values -}}
{{- if and $v.customMetrics (ne $v.metrics.dialect "dcgm") -}}
  {{- fail "customMetrics needs metrics.dialect: dcgm" -}}
{{- end -}}
{{- if and $v.kubernetes.podLabelAllowlistRegex (not $v.kubernetes.enablePodLabels) -}}
  {{- fail "kubernetes.podLabelAllowlistRegex needs kubernetes.enablePodLabels: true" -}}
{{- end -}}
{{- if or (has "-f" $v.arguments) (has "--collectors" $v.arguments) -}}
  {{- fail "arguments are for `gpustream run`; give dcgm-exporter's counters as customMetrics" -}}
{{- end -}}
{{- end }}
