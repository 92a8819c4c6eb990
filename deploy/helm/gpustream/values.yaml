# A value that dcgm-exporter's chart has too has the same name here. Any that this
# chart lacks, such as basicAuth, is refused.
# docs/guides/kubernetes.md says which rights each feature needs.

image:
  repository: gpustream
  tag: ""  # The default is the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []
nameOverride: ""
fullnameOverride: ""
namespaceOverride: ""
# This adds the namespace itself, for `helm template`. With `helm install`, create it beforehand.
createNamespace: false

# These make up the agent's pipeline. docs/reference/components.md lists each component's options.
pipeline:
  source: {type: auto, fields: [default, processes], interval: 5s}
  health: {}  # Options for the default rules, such as {expect_gpus: 8}.
  transforms: []  # These come after `health` and `jobs`.
  sinks: []  # Such as [{type: alertmanager, url: "http://alertmanager.monitoring.svc:9093"}].
  tags: {}
  onCallGuide: ""  # The URL of your copy of the on-call guide, which alerts then link to.
# These are more arguments for `gpustream run`.
arguments: []

metrics:
  dialect: gpustream  # With dcgm, the series have dcgm-exporter's names.
# With the dialect dcgm, this is the text of a counters file. Add its fields to pipeline.source.
customMetrics: ""

conditions:
  enabled: true  # This writes the node condition GPUProblem, and Events.
  severity: critical
silenceWhenCordoned: false
nodeAnnotations:
  enabled: false  # This writes each GPU's memory and load, for a scheduler.
kubernetes:
  enablePodUID: true  # This gives each pod's UID and owner.
  enablePodLabels: false
  podLabelAllowlistRegex: []
  rbac:
    create: true
kubernetesDRA:
  enabled: false
kubeletPath: /var/lib/kubelet/pod-resources

serviceAccount:
  create: true
  name: ""
  annotations: {}

# On NVIDIA nodes, set this to nvidia, unless NVIDIA's runtime is the default.
runtimeClassName: ""
# On AMD nodes, set this to where the host has ROCm, usually /opt/rocm.
rocmPath: ""
statePath: /var/lib/gpustream
hostPID: true  # The drivers identify processes by the host's process ids.
hostNetwork: false
priorityClassName: system-node-critical
resourceQuota:
  create: true  # GKE admits a system priority class only in a namespace that has a quota for it.
rollingUpdate:
  maxUnavailable: 10%
podLabels: {}
podAnnotations: {}
podSecurityContext: {}
# Only a privileged container can open /dev/kmsg and /dev/kfd.
securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
resources:
  requests: {cpu: 20m, memory: 128Mi}
  limits: {memory: 512Mi}
# Unless these two choose the nodes, the agent runs on those that a GPU operator has labelled. In
# any case, it leaves a node while NVIDIA's operator upgrades the driver.
nodeSelector: {}
affinity: {}
# The agent must keep watching a node that has been tainted because of a fault.
tolerations: [{operator: Exists}]
extraEnv: []
extraHostVolumes: []  # Each has a name and a hostPath.
extraConfigMapVolumes: []
extraVolumeMounts: []
livenessProbe: {periodSeconds: 20, timeoutSeconds: 10, failureThreshold: 6}
readinessProbe: {periodSeconds: 10, timeoutSeconds: 5}

service:
  enable: true
  type: ClusterIP
  port: 9400
  annotations: {}
# These two need the Prometheus Operator's resource definitions.
serviceMonitor:
  enabled: false
  interval: 15s
  scrapeTimeout: ""
  honorLabels: null  # The default is true, or false with the dialect dcgm.
  additionalLabels: {}
  relabelings: []
  metricRelabelings: []
prometheusRule:
  enabled: false
  faults: true  # Turn this off if the agents or the server page for faults themselves.
  additionalLabels: {}

server:
  enabled: false
  existingSecret: ""  # It needs the keys agent-token and user-token. The default has random ones.
  sinks: []  # The server's pagers.
  extraEnv: []
  persistence:
    size: 10Gi
    storageClassName: ""
    existingClaim: ""
  service:
    type: ClusterIP
    port: 9410
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations: []
