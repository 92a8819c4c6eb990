{{- if .Values.server.enabled }}
{{- $server := .Values.server }}
{{- $name := printf "%s-server" (include "gpustream.name" .) }}
{{- $pipeline := include "gpustream.serverPipeline" . }}
{{- if not $server.existingSecret }}
{{- /* An upgrade keeps the tokens that the agents and people already have. */}}
{{- $old := (lookup "v1" "Secret" (include "gpustream.namespace" .) $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "gpustream.serverMetadata" . | nindent 2 }}
data:
  {{- range $key := list "agent-token" "user-token" }}
  {{ $key }}: {{ get $old $key | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
---
{{- end }}
{{- if not $server.persistence.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "gpustream.serverMetadata" . | nindent 2 }}
  # The cluster's history outlives `helm uninstall`.
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $server.persistence.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote $server.persistence.size }}}
---
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpustream.serverMetadata" . | nindent 2 }}
data:
  server.yaml: |
    {{- $pipeline | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "gpustream.serverMetadata" . | nindent 2 }}
spec:
  type: {{ $server.service.type }}
  selector:
    app.kubernetes.io/name: {{ $name }}
  ports: [{name: http, port: {{ $server.service.port }}, targetPort: http}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpustream.serverMetadata" . | nindent 2 }}
spec:
  replicas: 1
  # Only one process may have the database.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ $name }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: {{ $name }}
        {{- include "gpustream.labels" . | nindent 8 }}
      annotations:
        checksum/pipeline: {{ sha256sum $pipeline | quote }}
    spec:
      automountServiceAccountToken: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      nodeSelector: {{ toJson $server.nodeSelector }}
      tolerations: {{ toJson $server.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        fsGroup: 65534
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: {{ include "gpustream.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run, --log-format, json, /etc/gpustream/server.yaml]
          env:
            - name: GPUSTREAM_AGENT_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "gpustream.serverSecret" . }}, key: agent-token}
            - name: GPUSTREAM_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "gpustream.serverSecret" . }}, key: user-token}
            {{- range $server.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          ports: [{name: http, containerPort: 9410}]
          # /health fails while the server may be missing faults, and the agents must still get through then.
          readinessProbe:
            tcpSocket: {port: http}
          livenessProbe:
            httpGet: {path: /sign-in, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 15
          resources: {{ toJson $server.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: pipeline, mountPath: /etc/gpustream, readOnly: true}
            - {name: state, mountPath: /var/lib/gpustream}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: pipeline, configMap: {name: {{ $name }}}}
        - name: state
          persistentVolumeClaim: {claimName: {{ $server.persistence.existingClaim | default $name }}}
        - {name: scratch, emptyDir: {}}
{{- end }}
