# This reads what agent.yaml writes to Kafka, and stores it in InfluxDB. It also raises alerts for
# a node that has stopped reporting, and for a GPU that is slower than its peers.
# Run as many copies as the load needs. Kafka shares the nodes among them.
#   KAFKA_BROKERS=kafka:9092 INFLUX_TOKEN=... gpustream run fleet.yaml
sources:
  - type: kafka
    brokers: ${KAFKA_BROKERS:-localhost:9092}
    topic: gpu.telemetry
    # The copies keep their state in the topic gpustream-state, which they create.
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

# Each sink has its own position in the topic, so one that is down delays no other.
sinks:
  - {type: stdout, records: [alert]}
  - type: influxdb
    url: ${INFLUX_URL:-http://localhost:8086}
    org: ${INFLUX_ORG:-lab}
    bucket: gpus
    token: ${INFLUX_TOKEN}
  # On the source's own topic, this sink publishes only the alerts that are raised here, so that
  # the topic's other consumers learn of a silent node too.
  - type: kafka
    name: own_alerts
    brokers: ${KAFKA_BROKERS:-localhost:9092}
    topic: gpu.telemetry
