---
# Source: gpustream/templates/namespace.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: "gpustream"
  labels: {pod-security.kubernetes.io/enforce: privileged}

---
# Source: gpustream/templates/rights.yaml
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gpustream
  namespace: "gpustream"
  labels:
    app.kubernetes.io/name: gpustream
    app.kubernetes.io/instance: "gpustream"
    app.kubernetes.io/part-of: gpustream
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
spec:
  hard: {pods: "100000"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical]}

---
# Source: gpustream/templates/rights.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpustream
  namespace: "gpustream"
  labels:
    app.kubernetes.io/name: gpustream
    app.kubernetes.io/instance: "gpustream"
    app.kubernetes.io/part-of: gpustream
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
---
# Source: gpustream/templates/agent.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpustream
  namespace: "gpustream"
  labels:
    app.kubernetes.io/name: gpustream
    app.kubernetes.io/instance: "gpustream"
    app.kubernetes.io/part-of: gpustream
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
data:
  node.yaml: |
    sources:
      - {"fields":["default","processes"],"interval":"5s","type":"auto"}
      - type: kernel_log
      - type: rdma
      - type: jobs
        kubelet: /var/lib/kubelet/pod-resources/kubelet.sock
        pod_details: true
        dra: false
    transforms:
      - {"type":"health"}
      - type: jobs
    sinks:
      - {type: stdout, records: [event, alert]}
      - type: prometheus
        listen: ":9400"
        dialect: "gpustream"
        # Any pod can scrape this port, so the host's processes and their users stay off it.
        transforms: [{type: filter, drop: {tags: {entity: process}}}]
      - type: kubernetes
        conditions: true
        condition_severity: "critical"
        silence_when_cordoned: false
        annotations: true
---
# Source: gpustream/templates/rights.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpustream
  labels:
    app.kubernetes.io/instance: "gpustream"
    app.kubernetes.io/part-of: gpustream
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get]}
---
# Source: gpustream/templates/rights.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpustream
  labels:
    app.kubernetes.io/instance: "gpustream"
    app.kubernetes.io/part-of: gpustream
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpustream
subjects:
  - kind: ServiceAccount
    name: gpustream
    namespace: "gpustream"
---
# Source: gpustream/templates/monitoring.yaml
apiVersion: v1
kind: Service
metadata:
  name: gpustream
  namespace: "gpustream"
  labels:
    app.kubernetes.io/name: gpustream
    app.kubernetes.io/instance: "gpustream"
    app.kubernetes.io/part-of: gpustream
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: gpustream
  ports: [{name: metrics, port: 9400, targetPort: metrics}]

---
# Source: gpustream/templates/agent.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpustream
  namespace: "gpustream"
  labels:
    app.kubernetes.io/name: gpustream
    app.kubernetes.io/instance: "gpustream"
    app.kubernetes.io/part-of: gpustream
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpustream
  updateStrategy:
    rollingUpdate: {"maxUnavailable":"10%"}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpustream
        app.kubernetes.io/instance: "gpustream"
        app.kubernetes.io/part-of: gpustream
        app.kubernetes.io/version: "0.1.0"
        app.kubernetes.io/managed-by: Helm
      annotations:
        # A change to the pipeline restarts the pods.
        checksum/pipeline: "dd48763800c0936d42477142052261082817b8d7725a7e56f3aacb46d9338a9e"
        prometheus.io/scrape: "true"
        prometheus.io/port: "9400"
    spec:
      serviceAccountName: gpustream
      automountServiceAccountToken: true
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 15
      hostPID: true
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: feature.node.kubernetes.io/amd-gpu
                operator: Exists
            - matchExpressions:
              - key: nvidia.com/gpu.present
                operator: In
                values:
                - "true"
              - key: nvidia.com/gpu.deploy.client
                operator: In
                values:
                - "true"
              - key: nvidia.com/gpu.deploy.device-plugin
                operator: NotIn
                values:
                - paused-for-driver-upgrade
                - paused-for-mig-change
            - matchExpressions:
              - key: nvidia.com/gpu.present
                operator: In
                values:
                - "true"
              - key: nvidia.com/gpu.deploy.client
                operator: DoesNotExist
              - key: nvidia.com/gpu.deploy.device-plugin
                operator: NotIn
                values:
                - paused-for-driver-upgrade
                - paused-for-mig-change
      tolerations: [{"operator":"Exists"}]
      containers:
        - name: gpustream
          image: "gpustream:0.1.0"
          imagePullPolicy: IfNotPresent
          args: ["run","--log-format","json","/etc/gpustream/node.yaml"]
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            # These let the agent see every GPU, without requesting any from the scheduler.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
          ports: [{name: metrics, containerPort: 9400}]
          # The probes avoid /health, which fails when the GPUs do. The pod on such a node must keep
          # running, must still be scraped, and must not hold up a rolling update.
          livenessProbe: {"failureThreshold":6,"httpGet":{"path":"/","port":"metrics"},"periodSeconds":20,"timeoutSeconds":10}
          readinessProbe: {"httpGet":{"path":"/","port":"metrics"},"periodSeconds":10,"timeoutSeconds":5}
          resources: {"limits":{"memory":"512Mi"},"requests":{"cpu":"20m","memory":"128Mi"}}
          securityContext: {"privileged":true,"readOnlyRootFilesystem":true,"runAsUser":0}
          volumeMounts:
            - {name: pipeline, mountPath: /etc/gpustream, readOnly: true}
            - {name: state, mountPath: /var/lib/gpustream}
            - {name: socket, mountPath: /run/gpustream}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
      volumes:
        - {name: pipeline, configMap: {name: gpustream}}
        - {name: state, hostPath: {path: "/var/lib/gpustream", type: DirectoryOrCreate}}
        - {name: socket, emptyDir: {}}
        - {name: pod-resources, hostPath: {path: "/var/lib/kubelet/pod-resources"}}
