# The error monitor for GPUs and NvSwitches: one alert per real fault, and none for users' bugs.
#   gpustream run errors.yaml         as root, or with CAP_SYSLOG, for the kernel log
#   gpustream alerts                  from another shell
#   gpustream test tests/health.yaml  after changing a rule
sources:
  # Xids and ECC events from the driver, error counters, slowdowns, and GPUs that stop answering.
  - type: ${GPU_SOURCE:-auto}
  # The worst Xids, every SXid and amdgpu's faults are only here.
  - type: kernel_log
    path: ${KERNEL_LOG:-/dev/kmsg}
  # Where nv-hostengine runs: SXids without the kernel log, and the state of the NvSwitches.
  # - {type: dcgm, fields: [switches], interval: 5s}

transforms:
  - type: health
    # Without it, the node should have the GPUs that it had before, and those on its PCI bus.
    expect_gpus: ${EXPECT_GPUS:-}
    # rules: {pcie_narrow: off, slowdown: {for: 5m}}
    # xids: {94: critical, 13: {count: 1000, within: 1h}}

sinks:
  - {type: stdout, records: [event, alert]}
  # - {type: alertmanager, url: "http://alertmanager:9093"}
  # - {type: webhook, format: slack, url: "${SLACK_WEBHOOK}", min_severity: critical}
  # - {type: kafka, brokers: "kafka:9092", topic: gpu.alerts, records: [event, alert]}
