# Every GPU, with its faults and alerts, for Prometheus to scrape.
#   gpustream run prometheus.yaml
#   curl localhost:9400/metrics
sources:
  - type: ${GPU_SOURCE:-auto}
    fields: [default, profiling, driver_version]
    interval: 5s
  - type: kernel_log

transforms:
  - type: health

sinks:
  # For a Prometheus on another host: LISTEN=:9400, and PROMETHEUS_TOKEN unless anyone may scrape.
  - {type: prometheus, listen: "${LISTEN:-127.0.0.1:9400}", token: "${PROMETHEUS_TOKEN:-}"}
