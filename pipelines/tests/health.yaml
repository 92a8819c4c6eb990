# What the default rules do, as tests: `gpustream test pipelines/tests/health.yaml`.
# Test GPU 0 is at the PCI address 0000:01:00, GPU 1 at 0000:02:00, and so on.
pipeline: ../errors.yaml

tests:
  - name: a busy, hot, power-capped GPU with full memory and old corrected errors is healthy
    input:
      - to: 50s
        values:
          gpu_util_percent: 100
          temperature_celsius: 88
          memory_free_bytes: 0
          clock_event_reasons: 0x4
          ecc_correctable_errors: 300
          pcie_replays: 5000
    until: 1h
    expect: []

  - name: an application's bugs page nobody
    input:
      - to: 10s
        every: 10ms
        log: "NVRM: Xid (PCI:0000:01:00): 13, pid=7, name=python, Graphics SM Warp Exception"
      - {event: xid, code: 31}
      - {event: xid, code: 43}
      - {event: xid, code: 45}
      - log: "amdgpu 0000:02:00.0: amdgpu: [gfxhub0] retry page fault (src_id:0 ring:0 vmid:3 pasid:9)"
    expect: []

  - name: a GPU that falls off the bus is one page, until the reboot
    input:
      - {gpu: [0, 1], to: 9s, values: {up: 1}}
      - at: 10s
        log:
          - "NVRM: Xid (PCI:0000:02:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."
          - "NVRM: GPU 0000:02:00.0: GPU has fallen off the bus."
          - "NVRM: Xid (PCI:0000:01:00): 154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)"
          - "NVRM: Xid (PCI:0000:02:00): 154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)"
      - {at: 10s, to: 5m, gpu: 1, values: {up: 0}}
      - {at: 4m, event: clear}  # refused: the GPU is still lost
      - {at: 10m, event: boot}
      - {at: 11m, gpu: [0, 1], values: {up: 1}}
    until: 1h
    expect:
      - {rule: xid, code: 79, gpu: 1, severity: critical, action: reboot_node, at: 10s}
      - {rule: xid, code: 79, state: resolved, reason: reset, count: 1, at: 10m}

  - name: a GPU that the reboot does not bring back pages again, with other advice
    input:
      - {event: xid, code: 79, gpu: 1}
      - {to: 10s, gpu: 1, values: {up: 0}}
      - {at: 10m, event: boot}
      - {at: 10m, to: 13m, gpu: 0, values: {up: 1}}
    expect:
      - {rule: xid, code: 79}
      - {rule: xid, state: resolved}
      - {rule: gpu_missing, action: contact_support, at: 690s, message: "0000:02:00.0"}

  - name: a GPU that stops answering pages until it has answered for 30 s
    input:
      - {at: 5s, to: 20s, values: {up: 0}}
      - {at: 21s, to: 1m, values: {up: 1}}
    expect:
      - {rule: gpu_lost, severity: critical, at: 7s}
      - {rule: gpu_lost, state: resolved, reason: recovered, at: 51s}

  - name: a GPU that comes and goes is one alert
    input:
      - {to: 4s, values: {up: 0}}
      - {at: 5s, to: 7s, values: {up: 1}}
      - {at: 8s, to: 12s, values: {up: 0}}
      - {at: 13s, to: 15s, values: {up: 1}}
      - {at: 16s, to: 20s, values: {up: 0}}
      - {at: 21s, to: 10m, values: {up: 1}}
    expect:
      - {rule: gpu_lost, at: 2s}
      - {rule: gpu_lost, state: resolved, at: 5m21s, message: "comes and goes: 3 times"}

  - name: a burst is one alert with a count, which stays until it is cleared
    input:
      - {to: 4m, every: 1m, event: xid, code: 119}
      - {at: 2d, event: clear}
    expect:
      - {rule: xid, code: 119, severity: critical, action: reset_gpu, at: 0s}
      - {rule: xid, state: resolved, reason: cleared, count: 5, at: 2d}

  - name: a memory error shows in five ways and is one page, until the GPU is reset
    input:
      - {values: {ecc_uncorrectable_errors: 0, row_remap_pending: 0, energy_joules: 9000000}}
      - {at: 1s, event: xid, code: 48}
      - {at: 1.1s, event: ecc, code: uncorrectable}
      - {at: 1.2s, event: xid, code: 63}
      - {at: 2s, to: 1m, values: {ecc_uncorrectable_errors: 1, row_remap_pending: 1}}
      - {at: 2h, values: {ecc_uncorrectable_errors: 0, row_remap_pending: 0, energy_joules: 900}}
    until: 3h
    expect:
      - {rule: xid, code: 48, severity: critical, action: reset_gpu}
      - {rule: xid, code: 48, state: resolved, reason: reset, at: 2h}

  - name: a new uncorrectable error pages without an Xid too
    input:
      - {values: {ecc_uncorrectable_errors: 0}}
      - {at: 1s, values: {ecc_uncorrectable_errors: 1}}
    until: 1d
    expect:
      - {rule: ecc_uncorrectable, severity: critical, action: reset_gpu, count: 1}

  - name: uncorrectable errors from before the first sample warn, and page if they are not mended
    input:
      - {gpu: 0, values: {ecc_uncorrectable_errors: 12, row_remap_pending: 0}}
      - {gpu: 1, values: {ecc_uncorrectable_errors: 12, row_remap_pending: 1}}
    expect:
      - {rule: ecc_uncorrectable, gpu: 0, severity: warning, count: 12}
      - {rule: ecc_uncorrectable, gpu: 1, severity: critical, action: reset_gpu}

  - name: a warning ends after a quiet time, and an unknown code is one
    input:
      - {to: 1m, every: 30s, event: xid, code: 998}
    until: 1h
    expect:
      - {rule: xid, code: 998, severity: warning}
      - {rule: xid, state: resolved, reason: quiet, count: 3, at: 16m}

  - name: an NVLink5 fault is as bad as its line says
    input:
      - log: "NVRM: Xid (PCI:0000:01:00): 145, RLW_REMAP Fatal XC0 i0 Link 03 (0x00000004 0x00000001)"
      - log: "NVRM: Xid (PCI:0000:02:00): 149, NETIR_BER_EVENT Nonfatal XC0 i0 Link 00 (0x00000013 0x00000000)"
    expect:
      - {code: 145, gpu: 0, severity: critical, action: reset_gpu}
      - {code: 149, gpu: 1, severity: warning, action: none}

  - name: a fatal NvSwitch error pages, and a corrected one does not
    input:
      - log:
          - "nvidia-nvswitch2: SXid (PCI:0000:c7:00.0): 20034, Fatal, Link 37 LTSSM Fault Up"
          - "nvidia-nvswitch2: SXid (PCI:0000:c7:00.0): 20034, Severity 1 Engine instance 37 Sub-engine instance 00"
          - "nvidia-nvswitch2: SXid (PCI:0000:c7:00.0): 11012, Correctable, Link 3 ingress ECC"
    expect:
      - {rule: sxid, code: 20034, gpu: "0000:c7:00.0", severity: critical, count: 1}

  - name: an AMD hang that a reset cures is one warning
    input:
      - log: "amdgpu 0000:01:00.0: amdgpu: ring gfx_0.0.0 timeout, signaled seq=4, emitted seq=6"
      - {at: 1s, log: "amdgpu 0000:01:00.0: amdgpu: GPU reset begin!"}
      - {at: 5s, log: "amdgpu 0000:01:00.0: amdgpu: GPU reset(2) succeeded!"}
    until: 1h
    expect:
      - {rule: ring_timeout, severity: warning}
      - {rule: ring_timeout, state: resolved, reason: quiet}

  - name: an AMD GPU is not lost while its driver resets it
    input:
      - {gpu: [0, 1], values: {up: 1}}
      - {at: 1s, log: "amdgpu 0000:01:00.0: amdgpu: GPU reset begin!"}
      - {at: 2s, to: 40s, gpu: [0, 1], values: {up: 0}}
      - {at: 41s, log: "amdgpu 0000:01:00.0: amdgpu: GPU reset(1) succeeded!"}
      - {at: 42s, to: 1m, gpu: [0, 1], values: {up: 1}}
    expect:
      - {rule: gpu_reset, code: succeeded, severity: warning}

  - name: an AMD reset that fails is one page
    input:
      - log:
          - "amdgpu 0000:01:00.0: amdgpu: GPU reset(1) failed"
          - "amdgpu 0000:01:00.0: amdgpu: GPU Recovery Failed: -110"
      - {to: 1m, values: {up: 0}}
    expect:
      - {rule: gpu_reset, code: failed, severity: critical, action: reboot_node}

  - name: an uncorrectable AMD error is one page, which the driver's reset ends
    input:
      - {values: {ecc_uncorrectable_errors: 0}}
      - {at: 1s, log: "amdgpu 0000:01:00.0: amdgpu: 1 new uncorrectable hardware errors detected in umc block"}
      - {at: 9s, log: "amdgpu 0000:01:00.0: amdgpu: GPU reset(1) succeeded!"}
      - {at: 10s, values: {ecc_uncorrectable_errors: 1}}
    until: 1h
    expect:
      - {rule: ras, severity: critical}
      - {rule: ras, state: resolved, reason: reset}

  - name: a PCIe link is narrow when it has had more lanes, and only under load
    input:
      - {values: {pcie_link_width: 16, gpu_util_percent: 90}}
      - {at: 1s, to: 5m, every: 10s, values: {pcie_link_width: 1, gpu_util_percent: 0}}
      - {at: 6m, to: 7m, values: {pcie_link_width: 8, gpu_util_percent: 90}}
      - {at: 8m, values: {pcie_link_width: 8, gpu_util_percent: 0}}
    expect:
      - {rule: pcie_narrow, severity: warning, at: 6m30s}

  - name: a GPU that is wired to 8 of its 16 lanes is healthy
    input:
      - {to: 10m, values: {pcie_link_width: 8, pcie_link_max_width: 16, gpu_util_percent: 90}}
    expect: []

  - name: a few link errors are nothing, and many that rise together are one warning
    input:
      - {values: {pcie_replays: 0, nvlink_crc_flit_errors: 0, nvlink_replay_errors: 0}}
      - {at: 1s, values: {pcie_replays: 9, nvlink_crc_flit_errors: 40, nvlink_replay_errors: 2}}
      - {at: 2s, values: {nvlink_crc_flit_errors: 9000, nvlink_replay_errors: 9000}}
      - {at: 5m, values: {pcie_replays: 100}}
    expect:
      - {rule: nvlink_crc_flit_errors, count: 9000, at: 2s}
      - {rule: pcie_replays, at: 5m}

  - name: links and the fabric get five minutes to start, and one cause is one page
    input:
      - {gpu: [0, 1], to: 6m, values: {fabric_state: 2, interconnect_links_up: 0, interconnect_links_down: 18}}
    expect:
      - {rule: fabric, severity: critical, at: 5m, message: "the same on GPU 1"}

  - name: what the driver asks for decides the severity and the action
    input:
      - {gpu: 0, to: 5s, values: {recovery_action: 1}}
      - {gpu: 1, to: 5s, values: {recovery_action: 3}}
    expect:
      - {rule: recovery_action, gpu: 0, severity: critical, action: reset_gpu}
      - {rule: recovery_action, gpu: 1, severity: warning}

  - name: a slowdown has to last
    input:
      - {to: 30s, values: {clock_event_reasons: 0x40}}
      - {at: 31s, values: {clock_event_reasons: 0}}
      - {at: 1m, to: 3m, values: {clock_event_reasons: 0x48}}
    expect:
      - {rule: slowdown, at: 2m}

  - name: readings that freeze under load are one warning
    input:
      - {to: 5m, values: {power_watts: 46.19, energy_joules: 1000, gpu_util_percent: 100}}
    expect:
      - {rule: power_frozen, severity: warning}

  - name: rows that wait to be remapped warn, and those that cannot be page
    input:
      - {gpu: 0, values: {row_remap_pending: 1}}
      - {gpu: 1, values: {row_remap_failed: 1}}
    expect:
      - {rule: row_remap_pending, gpu: 0, severity: warning, action: reset_gpu}
      - {rule: row_remap_failed, gpu: 1, severity: critical, action: contact_support}
