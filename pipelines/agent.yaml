# Run this on every node of a fleet. It sends samples, faults, alerts, jobs and heartbeats to
# Kafka, where fleet.yaml reads them.
#   KAFKA_BROKERS=kafka:9092 gpustream run agent.yaml
tags:
  cluster: ${CLUSTER:-dev}

# The agent repeats what is firing this often, for consumers that start late or miss a message.
heartbeat_interval: 30s

sources:
  - type: ${GPU_SOURCE:-auto}
  - type: kernel_log
  - type: rdma
  - type: jobs

transforms:
  - type: health
  - type: jobs

sinks:
  - type: kafka
    brokers: ${KAFKA_BROKERS:-localhost:9092}
    topic: gpu.telemetry
    compression: zstd
    # tls: {ca: /etc/ssl/kafka-ca.pem}
    # sasl: {mechanism: SCRAM-SHA-512, username: gpustream, password: "${KAFKA_PASSWORD}"}
