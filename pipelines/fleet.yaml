# Reads what agent.yaml writes, adds what only the whole fleet shows, and stores it.
# Run as many copies as it takes; Kafka shares the nodes among them.
#   KAFKA_BROKERS=kafka:9092 INFLUX_TOKEN=... gpustream run fleet.yaml
sources:
  - type: kafka
    brokers: ${KAFKA_BROKERS:-localhost:9092}
    topic: gpu.telemetry
    group: gpustream

transforms:
  - {type: rate, fields: [energy_joules]}
  - type: threshold
    rules:
      - {name: silent, absent: 1m, severity: critical}
      - name: straggler
        field: sm_clock_mhz
        outlier: 15%
        side: below
        for: 2m
        when: {field: gpu_util_percent, above: 50}

# A sink that is down holds up the others. To be paged meanwhile, give the pager a copy of this
# file with a `group` of its own.
sinks:
  - {type: stdout, records: [alert]}
  - type: influxdb
    url: ${INFLUX_URL:-http://localhost:8086}
    org: ${INFLUX_ORG:-lab}
    bucket: gpus
    token: ${INFLUX_TOKEN}
