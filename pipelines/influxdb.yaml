# This writes every GPU's default fields to InfluxDB 2 or 3, as means over 10 s.
#   INFLUX_TOKEN=... gpustream run influxdb.yaml
sources:
  - type: auto

transforms:
  - {type: rate, fields: [energy_joules]}

sinks:
  - type: influxdb
    url: ${INFLUX_URL:-http://localhost:8086}
    org: ${INFLUX_ORG:-lab}
    bucket: gpus
    token: ${INFLUX_TOKEN}
    # InfluxDB 1.x takes these in place of org, bucket and token:
    #   database: gpus
    #   username: gpustream
    #   password: ${file:/run/secrets/influx}
    transforms:
      - {type: aggregate, every: 10s, extremes: [power_watts, temperature_celsius]}
