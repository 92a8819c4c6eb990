# This simulates four GPUs for twelve seconds, so it needs no hardware and no server.
# GPU 2 gets an uncorrectable ECC error, and GPU 3 drops off the bus for a moment.
host: demo

sources:
  - type: simulated
    count: 4
    duration: 12s
    fields: [gpu_util_percent, temperature_celsius, energy_joules, ecc_uncorrectable_errors]
    interval: 1s
    faults:
      - {at: 2s, gpu: 2, ecc: 1}
      - {at: 6s, gpu: 3, lost: 2s}

transforms:
  # The rate of the energy counter, in joules a second, is the power in watts.
  - {type: rate, fields: [energy_joules]}
  - type: threshold
    rules:
      - {name: ecc, field: ecc_uncorrectable_errors, increase: 1, within: 8s, severity: critical,
         action: reset_gpu}
      - {name: gpu_down, field: up, below: 1, severity: critical, message: the GPU does not answer}

sinks:
  - type: stdout
    format: text
    transforms:
      - {type: filter, drop: {fields: [energy_joules, ecc_uncorrectable_errors]}}
