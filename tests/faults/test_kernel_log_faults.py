"""Each kind of fault, from its lines to the pages that the default rules give for it.

The lines are made up after the format strings of NVIDIA's open kernel modules (595) and of Linux
6.1 and 6.12, and after public reports for older and newer versions.
"""

from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustream.faults.kernel_log.saved import SavedLog
from gpustream.faults.kernel_log.times import Calendar
from gpustream.transforms.health.transform import Health, HealthOptions
from tests.support.logs import UUID, xid

LOGS = Path(__file__).with_name("kernel_logs")
CALENDAR = Calendar(1_790_000_000_000_000, UTC)
A, B = "0000:1a:00.0", "0000:2a:00.0"


def scan(data):
    return [found.event for found in SavedLog("here", CALENDAR).events([data])]


def dmesg(*lines):
    """Return the events of these lines, logged a second apart. A number is a longer pause."""
    now, text = 10, ""
    for line in lines:
        now += line if isinstance(line, int) else 1
        text += "" if isinstance(line, int) else f"[{now:5}.000000] {line}\n"
    return scan(text.encode())


def alerts(events):
    output = Health(HealthOptions(name="health")).process(events)
    return [record for record in output if record.kind == "alert"]


def pages(events):
    firing = (alert for alert in alerts(events) if alert.values["state"] == "firing")
    return [
        f"{where(alert)} {alert.tags['rule']} {alert.tags['severity']} {alert.values['action']}"
        for alert in firing
    ]


def where(record):
    return record.tags.get("pci", record.tags["entity"])


def counts(events):
    return Counter(f"{where(e)} {e.tags['event']}/{e.tags['code']}" for e in events)


def moment(event):
    return datetime.fromtimestamp(event.time_us // 10**6, UTC).strftime("%Y-%m-%d %H:%M:%S")


# fmt: off
FILES = [
    ("nvidia-init-failure.log", "node-a7", {"0000:4d:00.0 init_failed/adapter": 3},
     ["0000:4d:00.0 init_failed critical reboot_node"]),
    ("amd-init-failure.log", "here",
     {"0000:27:00.0 init_failed/probe": 1, "0000:a7:00.0 init_failed/probe": 1},
     [f"0000:{bus}:00.0 init_failed critical reboot_node" for bus in ("27", "a7")]),
    ("pcie-fatal.log", "here", {"0000:43:00.0 pcie_error/fatal": 1},
     ["0000:43:00.0 pcie_error critical reboot_node"]),
    ("driver-mismatch.log", "node-c3", {"node driver_mismatch/library": 2},
     ["node driver_mismatch critical reboot_node"]),
    ("nvidia-no-xid.log", "node-n8", {"node driver_error/nvlink_discovery": 2},
     ["node driver_error critical reboot_node"]),
    ("xid45-cause.log", "node-g3", {"0000:1b:00.0 xid/45": 2, "0000:43:00.0 xid/45": 1},
     ["0000:1b:00.0 xid critical reset_gpu", "0000:43:00.0 xid warning restart_app"]),
    ("amd-hang-wording.log", "here", {"0000:47:00.0 compute_hang/scheduler": 4},
     ["0000:47:00.0 compute_hang warning restart_app"]),
    ("amd-smu-hang.log", "node-r4", {"0000:63:00.0 smu_hang/no_response": 3},
     ["0000:63:00.0 smu_hang warning reset_gpu"]),
    ("amd-two-pages.log", "node-k5",
     {f"0000:2f:00.0 {kind}": 1
      for kind in ("ring_timeout/hung", "gpu_reset/begun", "gpu_reset/succeeded")},
     ["0000:2f:00.0 ring_timeout warning restart_app"]),
    ("amd-old-page-fault.log", "node-p1", {"0002:21:00.0 page_fault/memory": 1}, []),
    ("bug-report-twice.log", "node-b2", {"0000:3b:00.0 xid/62": 2},
     ["0000:3b:00.0 xid critical reset_gpu"]),
    ("interleaved.log", "10.0.0.21", {"0000:4c:00.0 xid/62": 1},
     ["0000:4c:00.0 xid critical reset_gpu"]),
    ("json-log.jsonl", "node-j1", {"0000:17:00.0 xid/79": 1},
     ["0000:17:00.0 xid critical reboot_node"]),
]
# fmt: on


def saved(name):
    return scan((LOGS / name).read_bytes())


@pytest.mark.parametrize(("name", "host", "expected", "paged"), FILES, ids=[f[0] for f in FILES])
def test_a_saved_log_gives_its_events_and_pages(name, host, expected, paged):
    events = saved(name)
    assert (counts(events), pages(events)) == (expected, paged)
    assert {event.tags["host"] for event in events} == {host}


def test_the_details_of_the_saved_logs():
    assert saved("interleaved.log")[0].tags["serial"] == "1000000000001"
    assert saved("amd-old-page-fault.log")[0].values["process"] == "encoder"
    assert saved("amd-two-pages.log")[0].values["pid"] == 2210
    assert saved("amd-init-failure.log")[0].values["detail"].endswith("with error -12")
    assert [moment(event) for event in saved("bug-report-twice.log")] == [
        "2024-03-13 22:40:05",
        "2024-03-14 09:31:47",
    ]
    assert [moment(e)[5:] for e in saved("local-month.log")] == ["11-12 03:14:09", "04-21 10:40:33"]
    causes = [str(event.values["message"]) for event in saved("xid45-cause.log")]
    assert [text.partition("caused by Xid ")[2][:3] for text in causes] == ["149", "145", "149"]


INIT = (
    f"NVRM: GPU {A}: RmInitAdapter failed! (0x62:0x40:1860)",
    f"NVRM: GPU {A}: rm_init_adapter failed, device minor number 0",
)
NAMED = f"NVRM: GPU at PCI:0000:1a:00: {UUID}"
RESET_REQUIRED = (
    "NVRM: nvAssertOkFailedNoLog: Assertion failed: Reset required [NV_ERR_RESET_REQUIRED] "
    "(0x00000062) returned from status @ kernel_channel.c:2874"
)
GPU_IS_LOST = (
    "NVRM: GPU3 nvCheckOkFailedNoLog: Check failed: GPU lost from the bus [NV_ERR_GPU_IS_LOST] "
    "(0x0000000F) returned from status @ journal.c:2239"
)
UVM = (
    "NVRM: nvGpuOpsReportFatalError: uvm encountered global fatal error 0x60, "
    "requiring os reboot to recover."
)
MISMATCH = (
    "NVRM: API mismatch: the client 'nvidia-smi' (pid 88)",
    "NVRM: has the version 595.84, but this kernel module has",
    "NVRM: the version 595.80.  Please make sure that this",
    "NVRM: kernel module and all NVIDIA driver components",
)
LOADING = "NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  595.84  Release Build"
AMD = f"amdgpu {A}: amdgpu: "
AMD_STARTED = f"[drm] Initialized amdgpu 3.57.0 20150101 for {A} on minor 1"
TIMEOUT = "[drm:amdgpu_job_timedout [amdgpu]] *ERROR* ring gfx_0.0.0 timeout, signaled seq=1"
SMU = AMD + "SMU: I'm not done with your previous command: SMN_C2PMSG_66:0x00000012"
PORT = "pcieport 0000:18:02.0: "
BRIDGE = "pci 0000:18:02.0: PCI bridge to [bus 19-1a]"
ENABLED = f"nvidia {A}: enabling device (0000 -> 0002)"
FATAL = PORT + "AER: Uncorrectable (Fatal) error message received from 0000:18:02.0"
NON_FATAL = PORT + f"AER: Uncorrected (Non-Fatal) error received: {A}"
NO_HANDLER = f"nvidia {A}: AER: can't recover (no error_detected callback)"
GIVEN_UP = PORT + "AER: device recovery failed"
LINK_DOWN = (PORT + "pciehp: Slot(4): Link Down", PORT + "pciehp: Slot(4): Card not present")


def non_fatal(status):
    return (
        NON_FATAL,
        f"nvidia {A}: PCIe Bus Error: severity=Uncorrected (Non-Fatal), type=Transaction Layer",
        f"nvidia {A}:   device [10de:2330] error status/mask={status}/00000000",
        NO_HANDLER,
        GIVEN_UP,
    )


def from_the_firmware(severity, address, vendor, device_class):
    fields = f"Error 0, type: {severity}", "section_type: PCIe error", f"device_id: {address}"
    fields += f"vendor_id: 0x{vendor}, device_id: 0x2330", f"class_code: {device_class}"
    return [f"{{1}}[Hardware Error]:   {field}" for field in fields]


REBOOT, RESET, RESTART = "critical reboot_node", "critical reset_gpu", "warning restart_app"
# fmt: off
SICK = {
    "an old driver names no GPU": (
        ["NVRM: RmInitAdapter failed! (0x26:0xffff:1375)",
         "NVRM: rm_init_adapter failed for device bearing minor number 0"],
        {"node init_failed/adapter": 1}, [f"node init_failed {REBOOT}"]),
    "two GPUs fail to initialise at once": (
        [INIT[0], INIT[0].replace(A, B), INIT[1], INIT[1].replace(A, B)],
        {f"{A} init_failed/adapter": 1, f"{B} init_failed/adapter": 1},
        [f"{A} init_failed {REBOOT}", f"{B} init_failed {REBOOT}"]),
    "an Xid explains the failure": (
        [NAMED, xid(143), *INIT, 600, *INIT],
        {f"{A} xid/143": 1, f"{A} init_failed/adapter": 2}, [f"{A} xid {RESET}"]),
    "no power cables": (
        [f"NVRM: GPU {A}: GPU does not have the necessary power cables connected.", *INIT],
        {f"{A} init_failed/power": 1}, [f"{A} init_failed critical contact_support"]),
    "a BAR is not assigned": (
        ["NVRM: This PCI I/O region assigned to your NVIDIA device is invalid:",
         f"nvidia: probe of {A} failed with error -1",
         f"nvidia {B}: probe with driver nvidia failed with error -1",
         "NVRM: None of the NVIDIA devices were initialized."],
        {f"{A} init_failed/probe": 1, f"{B} init_failed/probe": 1},
        [f"{A} init_failed {REBOOT}", f"{B} init_failed {REBOOT}"]),
    "off the bus at the probe": (
        [f"NVRM: The NVIDIA GPU {A}", "NVRM: (PCI ID: 10de:2330) installed in this system has",
         xid(13, "0000:2a:00"), "NVRM: fallen off the bus and is not responding to commands.",
         f"nvidia: probe of {A} failed with error -1",
         "NVRM: None of the NVIDIA devices were initialized."],
        {f"{A} xid/79": 1, f"{B} xid/13": 1}, [f"{A} xid {REBOOT}"]),
    "only an unsupported GPU": (
        [f"NVRM: ignoring the legacy GPU {A}", f"nvidia: probe of {A} failed with error -1",
         "NVRM: None of the NVIDIA devices were initialized."],
        {"node init_failed/unsupported": 1}, []),
    "a mismatch of versions": (
        [*MISMATCH, "nvidia-nvswitch: Version mismatch, kernel version 595.80 user version 595.84"],
        {"node driver_mismatch/library": 1, "node driver_mismatch/fabric_manager": 1},
        [f"node driver_mismatch {REBOOT}"]),
    "both lines of a failed NVLink discovery": (
        ["NVRM: knvlinkUpdatePostRxDetectLinkMask_IMPL: Failed to update Rx Detect Link mask!",
         "NVRM: GPU1 knvlinkDiscoverPostRxDetLinks: Getting peer1's postRxDetLinkMask failed!",
         RESET_REQUIRED],
        {"node driver_error/nvlink_discovery": 1, "node driver_error/reset_required": 1},
        [f"node driver_error {REBOOT}"]),
    "reset required, in the words of older drivers": (
        [RESET_REQUIRED.replace("NVRM:", "NVRM"),
         "nvidia-modeset: ERROR: GPU:0: Failed to initialize display engine: 0x62 "
         "(Reset required [NV_ERR_RESET_REQUIRED])"],
        {"node driver_error/reset_required": 2}, [f"node driver_error {REBOOT}"]),
    "reset required after its Xid": (
        [xid(119), "NVRM: nvAssertFailedNoLog: Assertion failed: GPU marked for reset @ a.c:1",
         RESET_REQUIRED, 7200, RESET_REQUIRED],
        {f"{A} xid/119": 1, f"{A} driver_error/reset_required": 1}, [f"{A} xid {RESET}"]),
    "errors before their Xid": (
        [GPU_IS_LOST, UVM, xid(79), GPU_IS_LOST], {f"{A} xid/79": 1}, [f"{A} xid {REBOOT}"]),
    "a fatal error of unified memory": (
        [xid(31), UVM], {f"{A} xid/31": 1, "node driver_error/uvm_fatal": 1},
        [f"node driver_error {REBOOT}"]),
    "Xid 45 after its cause": (
        [xid(149, text="NETIR_LINK_EVT Fatal XC0 i0 Link 03 (0x1 0x0)"),
         xid(45, text="Ch 00000001 caused by previous Xid 149"),
         xid(45, "0000:2a:00", "Ch 00000001 caused by previous Xid 31")],
        {f"{A} xid/149": 1, f"{A} xid/45": 1, f"{B} xid/45": 1}, [f"{A} xid {RESET}"]),

    "a fatal PCIe error, and then Xids": (
        [FATAL, f"nvidia {A}: AER: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Inacc",
         NO_HANDLER, GIVEN_UP, NAMED, xid(31), xid(79), *INIT],
        {f"{A} pcie_error/fatal": 1, f"{A} xid/31": 1, f"{A} xid/79": 1,
         f"{A} init_failed/adapter": 1}, [f"{A} pcie_error {REBOOT}"]),
    "the UUID comes long after the PCIe error": (
        [NO_HANDLER, *[ENABLED] * 300, NAMED, xid(79)],
        {f"{A} pcie_error/unrecovered": 1, f"{A} xid/79": 1}, [f"{A} pcie_error {REBOOT}"]),
    "a completion timeout": (
        non_fatal("00004000"), {f"{A} pcie_error/unrecovered": 1}, [f"{A} pcie_error {REBOOT}"]),
    "one unsupported request": (non_fatal("00100000"), {f"{A} pcie_error/non_fatal": 1}, []),
    "many unsupported requests": (
        non_fatal("00100000") * 4, {f"{A} pcie_error/non_fatal": 4},
        [f"{A} pcie_error warning none"]),
    "containment that names only the port": (
        [BRIDGE, ENABLED, ENABLED.replace(A, B),
         PORT + "DPC: containment event, status:0x1f01 source:0x0000", GIVEN_UP],
        {f"{A} pcie_error/fatal": 1}, [f"{A} pcie_error {REBOOT}"]),
    "the slot loses its link": (
        [BRIDGE, ENABLED, *LINK_DOWN], {f"{A} pcie_error/link_down": 1},
        [f"{A} pcie_error {REBOOT}"]),
    "no answer after a reset": (
        [f"nvidia {A}: not ready 65535ms after FLR; giving up",
         f"amdgpu {B}: Unable to change power state from D3cold to D0, device inaccessible"],
        {f"{A} gpu_unavailable/bus": 1, f"{B} gpu_unavailable/bus": 1},
        [f"{A} gpu_unavailable {REBOOT}", f"{B} gpu_unavailable {REBOOT}"]),
    "the firmware reports a fatal error": (
        from_the_firmware("fatal", A, "10de", "030200"),
        {f"{A} pcie_error/fatal": 1}, [f"{A} pcie_error {REBOOT}"]),
    "a switch has a fatal error": (
        [FATAL, NO_HANDLER.replace("nvidia", "nvidia-nvswitch")],
        {f"{A} pcie_error/fatal": 1}, [f"{A} pcie_error {REBOOT}"]),
    "amdgpu cannot recover its link": (
        [FATAL, "[drm] PCI error: detected callback, state(2)!!",
         AMD + "PCIe error recovery failed, err:-22", GIVEN_UP],
        {f"{A} pcie_error/fatal": 1}, [f"{A} pcie_error {REBOOT}"]),

    "a probe that fails in a newer kernel": (
        [f"amdgpu {A}: Fatal error during GPU init", AMD + "amdgpu: finishing device.",
         f"amdgpu {A}: probe with driver amdgpu failed with error -110",
         f"amdgpu {B}: probe with driver amdgpu failed with error -22"],
        {f"{A} init_failed/probe": 1, f"{B} init_failed/probe": 1},
        [f"{A} init_failed {REBOOT}", f"{B} init_failed {REBOOT}"]),
    "a failure to wake": (
        [AMD + "amdgpu_device_ip_resume failed (-62).", TIMEOUT.replace("[drm:", AMD + "[drm:")],
        {f"{A} init_failed/resume": 1, f"{A} ring_timeout/hung": 1}, [f"{A} init_failed {REBOOT}"]),
    "no compute device": (
        ["kfd kfd: amdgpu: device 1002:74a1 NOT added due to errors"],
        {"node init_failed/compute": 1}, ["node init_failed warning reboot_node"]),
    "every wording of a failed preemption": (
        [AMD + "qcm fence wait loop timeout expired",
         AMD + "The cp might be in an unrecoverable state due to an unsuccessful queues preemption",
         AMD + "HIQ MQD's queue_doorbell_id0 is not 0, Queue preemption time out",
         AMD + "XCC 3: Queue preemption failed for queue with doorbell_id: 80004008",
         "amdgpu: cp queue pipe 4 queue 0 preemption failed", "cp queue preemption time out."],
        {f"{A} compute_hang/queues": 5}, [f"{A} compute_hang {RESTART}"]),
    "a hang with no GPU, long before a reset": (
        [TIMEOUT, 120, AMD + "GPU reset begin!", AMD + "GPU reset(1) succeeded!"],
        {"node ring_timeout/hung": 1, f"{A} gpu_reset/begun": 1, f"{A} gpu_reset/succeeded": 1},
        [f"node ring_timeout {RESTART}"]),
    "each hang goes to the GPU that is reset next": (
        [TIMEOUT, AMD + "GPU reset begin!", TIMEOUT, f"amdgpu {B}: GPU reset begin!"],
        {f"{at} {kind}": 1 for at in (A, B) for kind in ("ring_timeout/hung", "gpu_reset/begun")},
        [f"{A} ring_timeout {RESTART}", f"{B} ring_timeout {RESTART}"]),
    "a silent SMU, and the hangs that follow": (
        [SMU, AMD + "SMU: No response msg_reg: 12 resp_reg: 0",
         AMD + "Msg issuing pre-check failed and SMU may be not in the right state!", TIMEOUT],
        {f"{A} smu_hang/no_response": 3, f"{A} ring_timeout/hung": 1},
        [f"{A} smu_hang warning reset_gpu"]),
    "an SMU that is silent during a reset": (
        [TIMEOUT, AMD + "GPU reset begin!", SMU, AMD + "GPU reset(1) succeeded!"],
        {f"{A} {kind}": 1 for kind in
         ("ring_timeout/hung", "gpu_reset/begun", "smu_hang/no_response", "gpu_reset/succeeded")},
        [f"{A} ring_timeout {RESTART}"]),
    "a silent SMU in older kernels": (
        [AMD + "Failed to send message 0x26, response 0x0",
         AMD + "Failed to send message 0x7, response 0xfe"],
        {f"{A} smu_hang/no_response": 1}, [f"{A} smu_hang warning reset_gpu"]),
    "an error that resets a whole hive": (
        [AMD + "{1}uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!",
         f"amdgpu {B}: amdgpu: GPU reset(1) succeeded!"],
        {f"{A} ras/uncorrectable": 1, f"{B} gpu_reset/succeeded": 1},
        [f"{A} ras critical reset_gpu"]),
    "a hang that resets a whole hive": (
        [TIMEOUT, AMD + "GPU reset begin!", AMD + "GPU reset(1) succeeded!",
         f"amdgpu {B}: amdgpu: GPU reset(1) succeeded!"],
        {f"{A} ring_timeout/hung": 1, f"{A} gpu_reset/begun": 1, f"{A} gpu_reset/succeeded": 1,
         f"{B} gpu_reset/succeeded": 1}, [f"{A} ring_timeout {RESTART}"]),
    "nouveau has every GPU": (
        [f"NVRM: GPU {A} is already bound to nouveau.", "NVRM: No NVIDIA devices probed."],
        {"node init_failed/nouveau": 1}, [f"node init_failed {REBOOT}"]),
    "firmware calls to a GPU that is lost": (
        ["NVRM: _issueRpcAndWait: rpcSendMessage failed with status 0x0000000f for fn 76!"],
        {"node driver_error/gpu_lost": 1}, [f"node driver_error {REBOOT}"]),
    "an SMU that has stopped": (
        [AMD + "SMU: response:0xFFFFFFFF for index:18 param:0x00000005 message:Transfer?",
         AMD + "SMU is in hanged state, failed to send smu message!",
         AMD + "device lost from bus!"],
        {f"{A} smu_hang/dead": 2, f"{A} gpu_unavailable/bus": 1}, [f"{A} smu_hang {REBOOT}"]),
}
HEALTHY = {
    "vfio has every GPU": [
        f"NVRM: GPU {A} is already bound to vfio-pci.", "NVRM: No NVIDIA devices probed."],
    "NVIDIA's boot": [
        "nvidia: loading out-of-tree module taints kernel.", BRIDGE, ENABLED, LOADING,
        "nvidia-nvswitch: Probing device 0000:05:00.0, Vendor Id = 0x10de, Device Id = 0x22a3",
        f"[drm] Initialized nvidia-drm 0.0.0 20160202 for {A} on minor 1", NAMED,
        "NVRM: Persistence mode is deprecated and will be removed in a future release.",
        "NVRM: nvCheckOkFailedNoLog: Check failed: Out of memory [NV_ERR_NO_MEMORY] (0x00000051)",
        PORT + "AER: enabled with IRQ 30", PORT + "DPC: error containment capabilities: Int Msg #0",
        PORT + "pciehp: Slot(4): Card present", PORT + "pciehp: Slot(4): Link Up"],
    "GPUs that the driver leaves alone": [
        f"NVRM: GPU {A} is already bound to vfio-pci.",
        "NVRM: The NVIDIA probe routine was not called for 1 device(s).",
        f"NVRM: The NVIDIA GPU {B} (PCI ID: 10de:128b)",
        "NVRM: installed in this system is not supported by open",
        f"nvidia: probe of {B} failed with error -1",
        "NVRM: ignoring the legacy GPU 0000:03:00.0",
        "nvidia 0000:03:00.0: probe with driver nvidia failed with error -1",
        "NVRM: Ignoring probe for VF 0000:1a:00.4 nvidia",
        "nvidia: probe of 0000:1a:00.4 failed with error -1",
        "NVRM: The NVIDIA probe routine failed for 3 device(s).", LOADING,
        "nvidia-gpu: probe of 0000:1a:00.3 failed with error -110", "NVRM: No NVIDIA GPU found."],
    "AMD's boot and sleep": [
        AMD + "smu driver if version = 0x0000003d, smu fw if version = 0x00000040",
        AMD + "SMU driver if version not matched", AMD + "SMU is initialized successfully!",
        AMD + "SMU: valid command, bad prerequisites: index:2 param:0x00000000",
        AMD + "RAS: optional ras ta ucode is not available", AMD + "MODE1 reset",
        AMD + "SMU is resuming...", "amdgpu: [powerplay] failed to send message 148 ret is 0",
        "kfd kfd: amdgpu: skipped device 1002:67df, PCI rejects atomics", AMD_STARTED,
        "kfd kfd: amdgpu: Failed to resume IOMMU for device 1002:15d8",
        "kfd kfd: amdgpu: device 1002:15d8 NOT added due to errors",
        f"amdgpu: probe of {B} failed with error -524"],
    "amdgpu tries again by itself": [AMD + "Fatal error during GPU init", AMD_STARTED],
    "corrected PCIe errors": [
        PORT + f"AER: Multiple Corrected error received: {A}",
        f"nvidia {A}: PCIe Bus Error: severity=Corrected, type=Physical Layer, (Receiver ID)",
        f"amdgpu {B}: PCIe Bus Error: severity=Correctable, type=Data Link Layer"],
    "what else the firmware reports": [
        *from_the_firmware("corrected", A, "10de", "030200"),
        *from_the_firmware("fatal", "0000:1a:00.1", "10de", "040300"),
        *from_the_firmware("fatal", B, "1a03", "030000")],
    "other devices' errors": [
        BRIDGE, ENABLED, "pci 0000:40:01.0: PCI bridge to [bus 41]",
        "pcieport 0000:40:01.0: AER: Uncorrected (Fatal) error received: 0000:41:00.0",
        "mlx5_core 0000:41:00.0: PCIe Bus Error: severity=Uncorrected (Fatal), type=Inaccessible",
        "pci 0000:41:00.1: AER: can't recover (no error_detected callback)",
        "pcieport 0000:40:01.0: AER: device recovery failed",
        "pcieport 0000:40:01.0: pciehp: Slot(9): Link Down",
        "pcieport 0001:18:02.0: pciehp: Slot(4): Link Down",
        "nvidia-gpu 0000:1a:00.3: Unable to change power state from D3hot to D0, device inacc",
        PORT + "pciehp: Slot(4): Link Down/Up ignored (recovered by DPC)"],
    "a GPU that a virtual machine resets": [
        BRIDGE, ENABLED, f"vfio-pci {A}: vgaarb: deactivate vga console", *LINK_DOWN],
    "a GPU that an operator removes": [
        BRIDGE, ENABLED,
        PORT + "pciehp: Slot(4): Button press: will power off in 5 sec", *LINK_DOWN],
}
# fmt: on


@pytest.mark.parametrize("name", SICK)
def test_a_fault_gives_its_events_and_one_page_for_each_device(name):
    lines, expected, paged = SICK[name]
    events = dmesg(*lines)
    assert (counts(events), pages(events)) == (expected, paged)


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_machine_gives_no_event(name):
    assert dmesg(*HEALTHY[name]) == []


@pytest.mark.parametrize(
    "lines",
    [
        [*MISMATCH, LOADING],
        [RESET_REQUIRED, LOADING],
        [
            AMD + "Fatal error during GPU init",
            f"amdgpu: probe of {A} failed with error -2",
            AMD_STARTED,
        ],
        [
            FATAL,
            AMD + "pci_channel_io_frozen: state(2)!!",
            PORT + "AER: device recovery successful",
        ],
    ],
)
def test_the_log_shows_that_a_fault_is_over(lines):
    assert [alert.values["state"] for alert in alerts(dmesg(*lines))] == ["firing", "resolved"]


def test_loading_the_driver_does_not_resolve_what_needs_a_reboot():
    assert [alert.values["state"] for alert in alerts(dmesg(UVM, LOADING))] == ["firing"]


def test_a_mismatch_names_both_versions_however_its_lines_were_kept():
    found = dmesg(*MISMATCH, "#012".join(MISMATCH))
    found += scan(("4,1,1,-;" + r"\x0a".join(MISMATCH)).encode())
    assert [(event.values["detail"], event.values["process"]) for event in found] == 3 * [
        (
            "API mismatch: the client 'nvidia-smi' (pid 88) has the version 595.84, "
            "but this kernel module has the version 595.80.",
            "nvidia-smi",
        )
    ]


def test_a_serial_number_that_could_be_either_gpus_goes_to_neither():
    other = NAMED.replace("1a", "2a", 1).replace(UUID[-4:], "ffff")
    serial = "NVRM: GPU Board Serial Number: 165000"
    found = dmesg(NAMED, other, serial + "1", serial + "2", xid(62), xid(62, "0000:2a:00"))
    assert ["serial" in event.tags for event in found] == [False, False]


def fault_of(address, pid):
    sender = f"amdgpu {address}: amdgpu: "
    return [
        sender + "[gfxhub] page fault (src_id:0 ring:8 vmid:3 pasid:9)",
        sender + f" in process job pid {pid} thread job pid {pid}",
    ]


@given(st.permutations([0, 0, 1, 1, 2, 2, 2, 3, 3]))
def test_a_follow_up_line_belongs_to_its_own_device_whatever_comes_between(turns):
    third = "0000:3a:00"
    reports = [
        fault_of(A, 11),
        fault_of(B, 22),
        [f"NVRM: GPU at PCI:{third}: {UUID}", "NVRM: GPU Board Serial Number: 7", xid(62, third)],
        [xid(13, "0000:4a:00"), "nvidia-nvswitch2: SXid (PCI:0000:c4:00.0): 24007, Severity 1 En"],
    ]
    found = scan("\n".join(reports[turn].pop(0) for turn in turns).encode())
    facts = {where(event): event.tags.get("serial", event.values["pid"]) for event in found}
    assert facts == {A: 11, B: 22, "0000:3a:00.0": "7", "0000:4a:00.0": 41}
