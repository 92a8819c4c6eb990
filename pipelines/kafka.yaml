# This sends samples to one Kafka topic, and alerts, events and heartbeats to another.
tags:
  cluster: ${CLUSTER:-dev}

sources:
  - type: auto

transforms:
  - type: threshold
    rules:
      - {name: gpu_down, field: up, below: 1, for: 10s, severity: critical}

sinks:
  - type: kafka
    brokers: ${KAFKA_BROKERS:-localhost:9092}
    topic: {sample: gpu.samples, default: gpu.alerts}
    compression: zstd
    # tls: {ca: /etc/ssl/kafka-ca.pem}
    # sasl: {mechanism: SCRAM-SHA-512, username: gpustream, password: "${KAFKA_PASSWORD}"}
