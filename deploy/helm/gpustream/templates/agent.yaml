{{- $v := .Values }}
{{- include "gpustream.check" . }}
{{- $pipeline := include "gpustream.agentPipeline" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpustream.metadata" . | nindent 2 }}
data:
  node.yaml: |
    {{- $pipeline | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpustream.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ include "gpustream.name" . }}
  updateStrategy:
    rollingUpdate: {{ toJson $v.rollingUpdate }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: {{ include "gpustream.name" . }}
        {{- include "gpustream.labels" . | nindent 8 }}
        {{- with $v.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        # A change to the pipeline restarts the pods.
        checksum/pipeline: {{ sha256sum $pipeline | quote }}
        {{- if not $v.serviceMonitor.enabled }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ $v.service.port | quote }}
        {{- end }}
        {{- with $v.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "gpustream.serviceAccount" . }}
      automountServiceAccountToken: {{ include "gpustream.rules" . | trim | empty | not }}
      {{- with $v.priorityClassName }}
      priorityClassName: {{ . }}
      {{- end }}
      {{- with $v.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      {{- with $v.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      {{- with $v.podSecurityContext }}
      securityContext: {{ toJson . }}
      {{- end }}
      terminationGracePeriodSeconds: 15
      hostPID: {{ $v.hostPID }}
      {{- if $v.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- with $v.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      affinity:
        {{- include "gpustream.affinity" . | nindent 8 }}
      tolerations: {{ toJson $v.tolerations }}
      containers:
        - name: gpustream
          image: {{ include "gpustream.image" . }}
          imagePullPolicy: {{ $v.image.pullPolicy }}
          args: {{ concat (list "run" "--log-format" "json") $v.arguments (list "/etc/gpustream/node.yaml") | toJson }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            # These let the agent see every GPU, without requesting any from the scheduler.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- if $v.server.enabled }}
            - name: GPUSTREAM_AGENT_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "gpustream.serverSecret" . }}, key: agent-token}
            {{- end }}
            {{- range $v.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          ports: [{name: metrics, containerPort: {{ $v.service.port }}}]
          # The probes avoid /health, which fails when the GPUs do. The pod on such a node must keep
          # running, must still be scraped, and must not hold up a rolling update.
          {{- range $probe := list "livenessProbe" "readinessProbe" }}
          {{- with index $v $probe }}
          {{ $probe }}: {{ merge (deepCopy .) (dict "httpGet" (dict "path" "/" "port" "metrics")) | toJson }}
          {{- end }}
          {{- end }}
          resources: {{ toJson $v.resources }}
          securityContext: {{ toJson $v.securityContext }}
          volumeMounts:
            - {name: pipeline, mountPath: /etc/gpustream, readOnly: true}
            - {name: state, mountPath: /var/lib/gpustream}
            - {name: socket, mountPath: /run/gpustream}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            {{- if $v.rocmPath }}
            - {name: rocm, mountPath: /opt/rocm, readOnly: true}
            {{- end }}
            {{- range $v.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: pipeline, configMap: {name: {{ include "gpustream.name" . }}}}
        - {name: state, hostPath: {path: {{ quote $v.statePath }}, type: DirectoryOrCreate}}
        - {name: socket, emptyDir: {}}
        - {name: pod-resources, hostPath: {path: {{ quote $v.kubeletPath }}}}
        {{- with $v.rocmPath }}
        - {name: rocm, hostPath: {path: {{ quote . }}}}
        {{- end }}
        {{- range $v.extraHostVolumes }}
        - {name: {{ quote .name }}, hostPath: {path: {{ quote .hostPath }}}}
        {{- end }}
        {{- range $v.extraConfigMapVolumes }}
        - {{ toJson . }}
        {{- end }}
