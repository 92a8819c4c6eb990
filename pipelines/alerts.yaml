# Alerts on the faults that GPU fields show, printed as they fire and resolve.
sources:
  - type: auto

transforms:
  - type: threshold
    rules:
      - {name: gpu_down, field: up, below: 1, for: 10s, severity: critical,
         message: "the GPU is lost, hung or unreadable"}
      - {name: ecc, field: ecc_uncorrectable_errors, increase: 1, within: 10m,
         severity: critical, action: reset_gpu}
      - {name: remap_failed, field: row_remap_failed, above: 0,
         severity: critical, action: contact_support}
      - {name: remap_pending, field: row_remap_pending, above: 0, action: reset_gpu}
      - {name: pcie_replays, field: pcie_replays, increase: 32, within: 1m}
      # The GPU's own verdict on its heat suits every model, which a fixed temperature does not.
      - {name: slowdown, field: clock_event_reasons, for: 1m,
         bits: [hw_slowdown, hw_thermal, sw_thermal, hw_power_brake]}

sinks:
  - {type: stdout, records: [event, alert], min_severity: warning}
