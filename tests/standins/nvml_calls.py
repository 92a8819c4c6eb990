"""Says which of the NVML stand-in's slots answer which call, and applies a board's answers.

A board is plain data that survives JSON: a mapping from a question to `(return code, value)`.

    "nvmlDeviceGetPowerUsage": (0, 69850)
    "nvmlDeviceGetClockInfo 1": (0, 345)            the arguments follow the name
    "nvmlDeviceGetNvLinkErrorCounter 4 2": (0, 17)  link 4, counter 2
    "nvmlDeviceGetUtilizationRates": (0, {"gpu": 100, "memory": 11})
    "nvmlDeviceGetFanSpeed": (3, None)              refused
    "field 82": (0, 48, 1)                          a field id; a third item is its value type
    "field 161 4": (0, 0)                           a field id and a scope
    "metric 2": (0, 97.5)                           a GPM metric

To teach the stand-in a call that only returns numbers or text, add a row to `GETTERS`. Its C
function and its slots are generated from that row. Any other call needs a C function and a row in
`HANDWRITTEN`.
"""

from tests.standins import nvml_details

INVALID_ARGUMENT, NOT_SUPPORTED = 2, 3
DOUBLE, UINT32, UINT64, INT32 = 0, 1, 3, 5
INTEGER_MARKED_AS_DOUBLE = 100
"""A value type of the stand-in's own. The entry says "double" and holds a 32-bit integer."""
FIELD_IDS, METRIC_IDS, MAX_LINKS, ALL_LINKS = 320, 64, 36, 0xFFFFFFFF

# Each row has the C type of the outputs ("unsigned", "uint64_t" or "text") and the slot. A call
# with several outputs has a slot for each, in order, and the first holds the return code.
GETTERS = {
    "nvmlDeviceGetName": ("text", "name"),
    "nvmlDeviceGetUUID": ("text", "uuid"),
    "nvmlDeviceGetSerial": ("text", "serial"),
    "nvmlDeviceGetBoardPartNumber": ("text", "part_number"),
    "nvmlDeviceGetVbiosVersion": ("text", "vbios"),
    "nvmlDeviceGetInforomImageVersion": ("text", "inforom"),
    "nvmlDeviceGetBrand": ("unsigned", "brand"),
    "nvmlDeviceGetArchitecture": ("unsigned", "architecture"),
    "nvmlDeviceGetPersistenceMode": ("unsigned", "persistence"),
    "nvmlDeviceGetSupportedEventTypes": ("uint64_t", "event_types"),
    "nvmlDeviceGetEnforcedPowerLimit": ("unsigned", "power_limit"),
    "nvmlDeviceGetPowerManagementLimit": ("unsigned", "set_limit"),
    "nvmlDeviceGetTotalEnergyConsumption": ("uint64_t", "energy"),
    "nvmlDeviceGetFanSpeed": ("unsigned", "fan"),
    "nvmlDeviceGetPerformanceState": ("unsigned", "pstate"),
    "nvmlDeviceGetCurrPcieLinkWidth": ("unsigned", "width"),
    "nvmlDeviceGetMaxPcieLinkWidth": ("unsigned", "max_width"),
    "nvmlDeviceGetCurrPcieLinkGeneration": ("unsigned", "generation"),
    "nvmlDeviceGetMaxPcieLinkGeneration": ("unsigned", "max_generation"),
    "nvmlDeviceGetGpuMaxPcieLinkGeneration": ("unsigned", "gpu_max_generation"),
    "nvmlDeviceGetPcieReplayCounter": ("unsigned", "replays"),
    "nvmlDeviceGetRetiredPagesPendingStatus": ("unsigned", "retirement_pending"),
    "nvmlDeviceGetEccMode": ("unsigned", {"current": "ecc_mode", "pending": "ecc_mode_pending"}),
    "nvmlDeviceGetRemappedRows": (
        "unsigned",
        {
            "corrRows": "remapped",
            "uncRows": "remapped_uncorrectable",
            "isPending": "remap_pending",
            "failureOccurred": "remap_failed",
        },
    ),
}

HANDWRITTEN = {
    "nvmlDeviceGetPciInfo": {
        "domain": "pci",
        "bus": "pci_bus",
        "device": "pci_device",
        "pciDeviceId": "pci_id",
        "pciSubSystemId": "pci_subsystem",
    },
    "nvmlDeviceGetUtilizationRates": {"gpu": "gpu_util", "memory": "memory_util"},
    "nvmlDeviceGetMemoryInfo_v2": {
        "total": "memory_total",
        "reserved": "memory_reserved",
        "used": "memory_used",
    },
    "nvmlDeviceGetPowerUsage": "power",
    "nvmlDeviceGetTemperature 0": "temperature",
    "nvmlDeviceGetTemperatureThreshold 0": "shutdown_temperature",
    "nvmlDeviceGetTemperatureThreshold 1": "slowdown",
    "nvmlDeviceGetTemperatureThreshold 2": "max_memory_temperature",
    "nvmlDeviceGetTemperatureThreshold 3": "max_temperature",
    "nvmlDeviceGetMarginTemperature": "margin",
    "nvmlDeviceGetClockInfo 1": "sm_clock",
    "nvmlDeviceGetClockInfo 2": "memory_clock",
    "nvmlDeviceGetCurrentClocksEventReasons": "reasons",
    "nvmlDeviceGetEncoderUtilization": "encoder",
    "nvmlDeviceGetDecoderUtilization": "decoder",
    "nvmlDeviceGetPcieThroughput 0": "pcie_tx",
    "nvmlDeviceGetPcieThroughput 1": "pcie_rx",
    "nvmlDeviceGetTotalEccErrors 0 0": "ecc_corrected",
    "nvmlDeviceGetTotalEccErrors 1 0": "ecc_uncorrected",
    "nvmlDeviceGetTotalEccErrors 0 1": "lifetime_corrected",
    "nvmlDeviceGetTotalEccErrors 1 1": "lifetime_uncorrected",
    "nvmlDeviceGetSramEccErrorStatus": {
        "bThresholdExceeded": "sram_threshold",
        "aggregateUncParity": "sram_parity",
    },
    "nvmlDeviceGetRepairStatus": {
        "bChannelRepairPending": "channel_repair",
        "bTpcRepairPending": "tpc_repair",
    },
    "nvmlDeviceGetUnrepairableMemoryFlag_v1": "unrepairable",
    "nvmlDeviceValidateInforom": "validate_inforom",
    "nvmlDeviceGetInforomVersion 0": "inforom_oem",
    "nvmlDeviceGetInforomVersion 1": "inforom_ecc",
    "nvmlDeviceGetInforomVersion 2": "inforom_power",
    "nvmlDeviceGetGpuFabricInfo": {
        "state": "fabric_state",
        "status": "fabric_status",
        "cliqueId": "fabric_clique",
    },
    # The later versions of the fabric's struct add these to the members of the first.
    "nvmlDeviceGetGpuFabricInfoV 2": {"healthMask": "fabric_health"},
    "nvmlDeviceGetGpuFabricInfoV 3": {"healthSummary": "fabric_summary"},
    "nvmlDeviceGetGridLicensableFeatures": "licensed",
    "nvmlDeviceGetMigMode": "mig",
    "nvmlDeviceGetGpuInstanceId": "gpu_instance",
    "nvmlDeviceGetComputeInstanceId": "compute_instance",
    "nvmlDeviceGetAttributes": {"multiprocessorCount": "sms"},
    "nvmlDeviceGetComputeRunningProcesses": "processes",
    "nvmlDeviceGetProcessUtilization": "process_use",
    "nvmlGpmQueryDeviceSupport": "gpm",
    "nvmlGpmSampleGet": "gpm_sample",
}
GETTERS |= nvml_details.GETTERS
HANDWRITTEN |= nvml_details.HANDWRITTEN
CALLS = {name: slots for name, (_, slots) in GETTERS.items()} | HANDWRITTEN

# These calls take a link. Each has a slot for the call as a whole, and a table of the links'
# answers. The error counters have five tables in a row, one for each counter.
LINK_CALLS = {
    "nvmlDeviceGetNvLinkState": ("links_up", FIELD_IDS),
    "nvmlDeviceGetNvLinkRemoteDeviceType": ("link_remote", FIELD_IDS + 1),
    "nvmlDeviceGetNvLinkErrorCounter": ("link_errors", FIELD_IDS + 2),
}
TABLES = FIELD_IDS + 7


def slot_names(slots):
    return [slots] if isinstance(slots, str) else list(slots.values())


def getters_source():
    """Return the C functions of `GETTERS`."""
    functions = []
    for name, (kind, slots) in GETTERS.items():
        names = slot_names(slots)
        if kind == "text":
            parameters = "char *out, unsigned size"
            body = f"return text(gpu, {slots.upper()}, out, size);"
        else:
            parameters = ", ".join(f"{kind} *{slot}" for slot in names)
            outputs = " ".join(f"*{slot} = gpu[{slot.upper()}].value;" for slot in names)
            body = f"CHECK(gpu, {names[0].upper()}); {outputs} return 0;"
        functions.append(f"int {name}(Gpu gpu, {parameters}) {{ {body} }}\n")
    return "".join(functions)


def refuse_everything(row):
    """Make a GPU refuse every question, so that it answers only what is applied afterwards."""
    questions = [*CALLS, *LINK_CALLS]
    questions += [f"field {number}" for number in range(FIELD_IDS)]
    questions += [f"metric {number}" for number in range(METRIC_IDS)]
    apply(row, dict.fromkeys(questions, (NOT_SUPPORTED, None)))


def apply(row, answers):
    """Give a GPU's row these answers, and leave its others. An unknown call is a KeyError."""
    for question, (code, value, *value_type) in answers.items():
        name, *words = question.split()
        arguments = [int(word) for word in words]
        if name == "field":
            slot = row.field(arguments[0])
            slot.type = value_type[0] if value_type else UINT64
            _apply_scoped(row, slot, arguments[0], arguments[1:], code, value)
        elif name in LINK_CALLS:
            slot_name, table = LINK_CALLS[name]
            link, counter = arguments[:1], sum(arguments[1:])
            _apply_scoped(row, getattr(row, slot_name), table + counter, link, code, value)
        elif name == "metric":
            slot = row.metric(arguments[0])
            slot.value, slot.code = round(1000 * (value or 0)), code
        else:
            _apply_call(row, CALLS[question], code, value)


def _apply_scoped(row, slot, table, scope, code, value):
    if scope:
        row.set_scope(table, scope[0], code, value or 0)
        slot.code = 0
    else:
        slot.value, slot.code = value or 0, code
        row.forget_scopes(table)


def _apply_call(row, slots, code, value):
    if isinstance(slots, str):
        values = {slots: value}
    else:
        values = {slots[member]: item for member, item in (value or {}).items() if member in slots}
    for name, item in values.items():
        if isinstance(item, str):
            getattr(row, name).text = item.encode()
        elif item is not None:
            getattr(row, name).value = item
    getattr(row, slot_names(slots)[0]).code = code
