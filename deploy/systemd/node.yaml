# This is a starting point for /etc/gpustream/node.yaml. It writes alerts to the journal, counts
# jobs, and serves everything to Prometheus.
sources:
  - {type: "${GPU_SOURCE:-auto}", fields: [default, processes], interval: 5s}
  - type: kernel_log
  - type: rdma
  - type: jobs

transforms:
  - type: health
  - type: jobs

sinks:
  - {type: stdout, format: text, records: [event, alert]}
  # The port is not dcgm-exporter's 9400, so that both can run. If Prometheus is on another host,
  # set LISTEN=:9401.
  - {type: prometheus, listen: "${LISTEN:-127.0.0.1:9401}"}
