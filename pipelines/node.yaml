# This is a complete agent for a node. It sends samples, rates and alerts to InfluxDB and to Kafka.
#   INFLUX_TOKEN=... gpustream run node.yaml
sources:
  - type: ${GPU_SOURCE:-auto}
    fields: [default]
    interval: 1s
  - type: kernel_log
    path: ${KERNEL_LOG:-/dev/kmsg}
  - type: rdma

transforms:
  - {type: rate, fields: [energy_joules]}
  - {type: derivative, fields: [temperature_celsius]}
  - type: health

sinks:
  - {type: stdout, records: [event, alert]}
  - type: kafka
    brokers: ${KAFKA_BROKERS:-localhost:9092}
    topic: gpu.telemetry
  - type: influxdb
    url: ${INFLUX_URL:-http://localhost:8086}
    org: ${INFLUX_ORG:-lab}
    bucket: gpus
    token: ${INFLUX_TOKEN}
