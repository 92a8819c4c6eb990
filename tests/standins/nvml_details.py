"""The NVML stand-in's calls for a GPU's limits, modes and identifiers, and its rarer counters.

`nvml_calls` takes in the two tables, and nvml_details.c has the handwritten calls.
"""

GETTERS = {
    "nvmlDeviceGetIndex": ("unsigned", "nvml_index"),
    "nvmlDeviceGetMinorNumber": ("unsigned", "minor_number"),
    "nvmlDeviceGetComputeMode": ("unsigned", "compute_mode"),
    "nvmlDeviceGetVirtualizationMode": ("unsigned", "virtualization"),
    "nvmlDeviceGetInforomConfigurationChecksum": ("unsigned", "inforom_checksum"),
    "nvmlDeviceGetPowerManagementDefaultLimit": ("unsigned", "default_limit"),
    "nvmlDeviceGetPowerManagementLimitConstraints": (
        "unsigned",
        {"minLimit": "lowest_limit", "maxLimit": "highest_limit"},
    ),
    "nvmlDeviceGetAutoBoostedClocksEnabled": (
        "unsigned",
        {"isEnabled": "auto_boost", "defaultIsEnabled": "default_auto_boost"},
    ),
    "nvmlDeviceGetCudaComputeCapability": (
        "unsigned",
        {"major": "capability_major", "minor": "capability_minor"},
    ),
}

_SPARE_ROWS = ("max", "high", "partial", "low", "none")
_PLATFORM = ("chassisSerialNumber", "ibGuid", "slotNumber", "trayIndex", "hostId", "peerType")
_PLATFORM += ("moduleId",)
# By the kind of error, the kind of counter, and the location: shared memory, the CBU or SRAM.
_ECC = [(kind, span, where) for kind in (0, 1) for span in (0, 1) for where in (5, 6, 7)]

# The C functions count on the slots of one call being in this order.
HANDWRITTEN = {
    "nvmlDeviceGetClockInfo 3": "video_clock",
    **{f"nvmlDeviceGetMaxClockInfo {kind}": f"max_clock_{kind}" for kind in range(4)},
    **{f"nvmlDeviceGetApplicationsClock {kind}": f"application_clock_{kind}" for kind in range(4)},
    "nvmlDeviceGetBAR1MemoryInfo": {"bar1Total": "bar1_total", "bar1Used": "bar1_used"},
    "nvmlDeviceGetRowRemapperHistogram": {level: f"banks_{level}" for level in _SPARE_ROWS},
    **{
        f"nvmlDeviceGetMemoryErrorCounter {kind} {span} {where}": f"ecc_at_{kind}_{span}_{where}"
        for kind, span, where in _ECC
    },
    "nvmlDeviceGetCpuAffinity": {str(word): f"cpu_affinity_{word}" for word in range(4)},
    "nvmlDeviceGetMemoryAffinity": {str(word): f"memory_affinity_{word}" for word in range(4)},
    "nvmlDeviceGetPlatformInfo": {member: f"platform_{member.lower()}" for member in _PLATFORM},
    # These two are about the node. The stand-in answers them from its first GPU.
    "nvmlSystemGetCudaDriverVersion_v2": "cuda_version",
    "nvmlSystemGetConfComputeState": {"ccFeature": "confidential_computing"},
}

_UINT32 = 1
_COUNTER_IDS = (
    *(*range(7, 17), *range(18, 28), 160, 173, 201, 203, 206, 207, *range(209, 213), 215, 219),
    *(231, 232, 233, *range(235, 251)),
)
ANSWERS = {
    "nvmlDeviceGetIndex": (0, 0),
    "nvmlDeviceGetMinorNumber": (0, 2),
    "nvmlDeviceGetComputeMode": (0, 3),
    "nvmlDeviceGetVirtualizationMode": (0, 1),
    "nvmlDeviceGetInforomConfigurationChecksum": (0, 0xC0FFEE),
    "nvmlDeviceGetPowerManagementDefaultLimit": (0, 690_000),
    "nvmlDeviceGetPowerManagementLimitConstraints": (0, {"minLimit": 200_000, "maxLimit": 710_000}),
    "nvmlDeviceGetAutoBoostedClocksEnabled": (0, {"isEnabled": 1, "defaultIsEnabled": 0}),
    "nvmlDeviceGetCudaComputeCapability": (0, {"major": 8, "minor": 9}),
    "nvmlDeviceGetClockInfo 3": (0, 1755),
    **{f"nvmlDeviceGetMaxClockInfo {kind}": (0, 2000 + kind) for kind in range(4)},
    **{f"nvmlDeviceGetApplicationsClock {kind}": (0, 1000 + kind) for kind in range(4)},
    "nvmlDeviceGetBAR1MemoryInfo": (0, {"bar1Total": 128 << 30, "bar1Used": 3 << 20}),
    "nvmlDeviceGetRowRemapperHistogram": (
        0,
        dict(zip(_SPARE_ROWS, (2550, 4, 3, 2, 1), strict=True)),
    ),
    **{
        f"nvmlDeviceGetMemoryErrorCounter {kind} {span} {where}": (0, int(f"9{kind}{span}{where}"))
        for kind, span, where in _ECC
    },
    "nvmlDeviceGetCpuAffinity": (0, {"0": 2**64 - 1, "1": 0xFF}),
    "nvmlDeviceGetMemoryAffinity": (0, {"0": 2}),
    "nvmlDeviceGetPlatformInfo": (
        0,
        dict(zip(_PLATFORM, ("1820425190259", 0x00ABCD0000EF0012, 26, 16, 1, 0, 4), strict=True)),
    ),
    "nvmlSystemGetCudaDriverVersion_v2": (0, 12080),
    "nvmlSystemGetConfComputeState": (0, {"ccFeature": 0}),
    "nvmlDeviceGetTemperatureThreshold 2": (0, 95),
    # Each counter is 1000 more than its field id.
    **{f"field {number}": (0, 1000 + number) for number in _COUNTER_IDS},
    **{f"field {n}": (0, n * 1_000_000_000 + 250_000_000) for n in (80, 81)},
    "field 170": (0, 10, _UINT32),
    "field 171": (0, 1, _UINT32),
    "field 172": (0, 44712, _UINT32),
    "field 234": (0, 0, _UINT32),
    # A bit error rate of 3e-12, and NVML's way to say that there has been no error.
    "field 220": (0, 3 << 8 | 12),
    "field 222": (0, 15 << 8 | 255),
}
"""The answers of the GPU that has every field, each with a value of its own."""

REFUSALS = dict.fromkeys(ANSWERS, (3, None))
