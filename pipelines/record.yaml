# This makes a recording for replay.yaml. It has the default fields once a second, and the power
# ten times a second.
sources:
  - type: auto
    watches:
      - {fields: [power_instant_watts], interval: 100ms}

sinks:
  - type: file
    path: ${RECORDING:-recording.jsonl}   # A relative path starts from this file's folder.
    max_size: 100MiB
    keep: 5
