# This tries a rule on a recording. It gives the same alerts that a live run would have given.
#   RECORDING=$PWD/recording.jsonl gpustream run replay.yaml
sources:
  - type: replay
    path: ${RECORDING}
    records: [sample]   # Leave out the recorded alerts, so that only the rule below raises any.

transforms:
  - type: threshold
    rules:
      - {name: hot, field: temperature_celsius, above: 85, clear: 80, for: 30s}

sinks:
  - {type: stdout, records: [alert]}
