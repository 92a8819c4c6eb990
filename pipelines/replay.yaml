# Tries a rule on a recording. The alerts are those that the live run would have given.
#   RECORDING=$PWD/recording.jsonl gpustream run replay.yaml
sources:
  - type: replay
    path: ${RECORDING}
    records: [sample]   # show only the alerts of the rule below, and none that were recorded

transforms:
  - type: threshold
    rules:
      - {name: hot, field: temperature_celsius, above: 85, clear: 80, for: 30s}

sinks:
  - {type: stdout, records: [alert]}
