# This serves every GPU's fields, faults and alerts for Prometheus to scrape.
#   gpustream run prometheus.yaml
#   curl localhost:9400/metrics
sources:
  - type: ${GPU_SOURCE:-auto}
    fields: [default, profiling, driver_version]
    interval: 5s
  - type: kernel_log
  - type: rdma

transforms:
  - type: health

sinks:
  # If Prometheus is on another host, set LISTEN=:9400. Set PROMETHEUS_TOKEN too, unless anyone
  # may scrape.
  - {type: prometheus, listen: "${LISTEN:-127.0.0.1:9400}", token: "${PROMETHEUS_TOKEN:-}"}
