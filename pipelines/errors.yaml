# This watches GPUs and NvSwitches for faults. It raises one alert for each real fault, and none
# for bugs in users' programs.
#   gpustream run errors.yaml         as root, or with CAP_SYSLOG, for the kernel log
#   gpustream alerts                  from another shell
#   gpustream test tests/health.yaml  after changing a rule
sources:
  # The driver reports Xids, ECC errors, error counters, slowdowns and GPUs that stop answering.
  - type: ${GPU_SOURCE:-auto}
  # The worst Xids, every SXid and amdgpu's faults show only in the kernel log.
  - type: kernel_log
    path: ${KERNEL_LOG:-/dev/kmsg}
  - type: rdma
  # If nv-hostengine runs here, this adds the NvSwitches' state, and SXids without the kernel log.
  # - {type: dcgm, fields: [switches], interval: 5s}

transforms:
  - type: health
    # If this is empty, the node is expected to have the GPUs that it had before, and those that
    # are on its PCI bus.
    expect_gpus: ${EXPECT_GPUS:-}
    # These examples change the default rules, and the alerts for single Xids:
    # rules: {pcie_narrow: off, slowdown: {for: 5m}}
    # xids: {94: critical, 13: {count: 1000, within: 1h}}

sinks:
  - {type: stdout, records: [event, alert]}
  # - {type: alertmanager, url: "http://alertmanager:9093"}
  # - {type: webhook, format: slack, url: "${SLACK_WEBHOOK}", min_severity: critical}
  # - {type: kafka, brokers: "kafka:9092", topic: gpu.alerts, records: [event, alert]}
