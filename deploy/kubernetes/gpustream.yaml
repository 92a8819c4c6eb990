# This runs an agent on every GPU node. docs/guides/kubernetes.md says what to change first.
apiVersion: v1
kind: Namespace
metadata:
  name: gpustream
  labels: {pod-security.kubernetes.io/enforce: privileged}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpustream, namespace: gpustream}
---
# Only the `kubernetes` sink needs this role, to patch its node's annotations. RBAC cannot limit
# that to one node. If you remove the sink, remove this role and its binding too.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpustream}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpustream}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpustream}
subjects:
  - {kind: ServiceAccount, name: gpustream, namespace: gpustream}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: gpustream, namespace: gpustream}
data:
  node.yaml: |
    sources:
      - {type: auto, fields: [default, processes], interval: 5s}
      - type: kernel_log
      - {type: jobs, kubelet: /var/lib/kubelet/pod-resources/kubelet.sock}
    transforms:
      - type: health
      - type: jobs
    sinks:
      - {type: stdout, records: [event, alert]}
      - type: prometheus
        listen: ":9400"
        # Any pod can scrape this port, so the host's processes and their users stay off it.
        transforms: [{type: filter, drop: {tags: {entity: process}}}]
      - type: kubernetes
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: gpustream, namespace: gpustream}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpustream}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpustream}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9400"}
    spec:
      serviceAccountName: gpustream
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 15
      # The drivers identify processes by the host's process ids.
      hostPID: true
      # runtimeClassName: nvidia
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: nvidia.com/gpu.present, operator: In, values: ["true"]}]
              - matchExpressions: [{key: feature.node.kubernetes.io/amd-gpu, operator: Exists}]
      # The agent must keep watching a node that has been tainted because of a fault.
      tolerations: [{operator: Exists}]
      containers:
        - name: gpustream
          image: gpustream:0.1.0
          args: [run, --log-format, json, /etc/gpustream/node.yaml]
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            # These let the agent see every GPU, without requesting any from the scheduler.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
          ports: [{name: metrics, containerPort: 9400}]
          # The probe avoids /health, which fails when the GPUs do. The pod on such a node must
          # still be scraped, and must not hold up a rolling update.
          readinessProbe:
            tcpSocket: {port: metrics}
          resources:
            requests: {cpu: 20m, memory: 128Mi}
            limits: {memory: 512Mi}
          # Only a privileged container can open /dev/kmsg and /dev/kfd.
          securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: pipeline, mountPath: /etc/gpustream, readOnly: true}
            - {name: state, mountPath: /var/lib/gpustream}
            - {name: socket, mountPath: /run/gpustream}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            # - {name: rocm, mountPath: /opt/rocm, readOnly: true}
      volumes:
        - {name: pipeline, configMap: {name: gpustream}}
        - {name: state, hostPath: {path: /var/lib/gpustream, type: DirectoryOrCreate}}
        - {name: socket, emptyDir: {}}
        - {name: pod-resources, hostPath: {path: /var/lib/kubelet/pod-resources}}
        # - {name: rocm, hostPath: {path: /opt/rocm}}
