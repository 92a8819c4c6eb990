# A start for /etc/gpustream/node.yaml: alerts into the journal, and everything for Prometheus.
sources:
  - {type: "${GPU_SOURCE:-auto}", fields: [default, processes], interval: 5s}
  - type: kernel_log
  - type: jobs

transforms:
  - type: health
  - type: jobs

sinks:
  - {type: stdout, format: text, records: [event, alert]}
  # Not dcgm-exporter's 9400, so that both can run. For a Prometheus on another host: LISTEN=:9401
  - {type: prometheus, listen: "${LISTEN:-127.0.0.1:9401}"}
