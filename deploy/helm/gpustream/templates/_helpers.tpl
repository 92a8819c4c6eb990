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
{{- printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote -}}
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
nodeAffinity:
  requiredDuringSchedulingIgnoredDuringExecution:
    nodeSelectorTerms:
      {{- range list `operator: In, values: ["true"]` "operator: DoesNotExist" }}
      - matchExpressions:
          {{- if not $.Values.nodeSelector }}
          - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
          {{- end }}
          - {key: nvidia.com/gpu.deploy.client, {{ . }}}
          - key: nvidia.com/gpu.deploy.device-plugin
            operator: NotIn
            values: [paused-for-driver-upgrade, paused-for-mig-change]
      {{- end }}
      - matchExpressions:
          - {key: feature.node.kubernetes.io/amd-gpu, operator: Exists}
{{- end }}
