# A recording for replay.yaml: the default fields each second, and power ten times a second.
sources:
  - type: auto
    watches:
      - {fields: [power_instant_watts], interval: 100ms}

sinks:
  - type: file
    path: ${RECORDING:-recording.jsonl}   # relative to this file
    max_size: 100MiB
    keep: 5
