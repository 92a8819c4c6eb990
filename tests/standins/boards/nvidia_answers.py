"""Works out NVML's raw answers, in the form that `nvml_calls` describes, from a GPU's state.

What a capture shows as "N/A" is refused as not supported. Beyond the captures:

- Which generation has which call or field id is from nvml.h, as are the scopes. DCGM's cache
  manager shows that the NVLink5 counters take the scope of all links.
- On Hopper the legacy CRC totals are refused (NVIDIA/DCGM#173), and the other legacy totals succeed
  and stay at 0 (DataDog/datadog-agent#55966).
- Under MIG the links read as down (a comment in DCGM's topology code).
- Driver 545 marks the memory temperature as a double (a comment in DCGM's cache manager).

These are inferred: that fields 161-163 refuse the scope of all links, which no source gives them;
that a link that has failed refuses its counters as an unused port does; that field 147 counts only
links that are up; that a board with margins refuses the threshold call, which nvml.h announces;
whether field 91 is 0 or refused without NVLink; and the driver release that brought each call.
"""

from collections import Counter
from dataclasses import dataclass, field

from tests.standins.boards.node import pcie_link
from tests.standins.boards.nvidia_profiles import ADA, AMPERE, BLACKWELL, HOPPER, Board, Load
from tests.standins.nvml_calls import ALL_LINKS, INT32, INTEGER_MARKED_AS_DOUBLE, UINT32, UINT64

REFUSED, DENIED, NO_FUNCTION, WRONG_VERSION = (3, None), (4, None), (13, None), (25, None)
NOT_STARTED, IN_PROGRESS, COMPLETED = 1, 2, 3
SOFTWARE_THERMAL, HARDWARE_THERMAL, POWER_BRAKE = 0x20, 0x40, 0x80
MIB = 1 << 20

# Each kind of error has a field id, a counter of the per-link call, and a legacy total.
OLDER_LINK_ERRORS = {"replay": (161, 0, 52), "recovery": (162, 1, 59), "crc": (163, 2, 38)}
NVLINK5_ERRORS = {"receive": 208, "recovery": 213, "failed_recovery": 214, "symbol": 221}
# The time spent under each clock event reason is in these fields, in nanoseconds.
_REASON_FIELDS = {74: 0x4, 75: SOFTWARE_THERMAL | HARDWARE_THERMAL, 76: 0x10, 77: 0, 78: 0x1, 79: 0}
_NEWER_REASON_FIELDS = {269: SOFTWARE_THERMAL, 270: HARDWARE_THERMAL, 271: POWER_BRAKE}
REASON_FIELDS = _REASON_FIELDS | _NEWER_REASON_FIELDS
# GPM metrics at full load: percentages, and from id 20 on MiB/s.
_METRICS = {1: 99, 2: 95, 3: 30, 4: 5, 5: 60, 6: 0, 7: 60, 9: 0, 10: 25, 11: 0, 12: 8, 13: 1}
_METRICS |= {20: 300, 21: 900}


@dataclass
class State:
    """What is true of one GPU."""

    board: Board
    driver: str
    load: Load
    is_privileged: bool = True
    power_factor: float = 1
    extra_celsius: int = 0
    slowdown_reasons: int = 0
    millijoules: float = 250_000_000
    link_kib: float = 0
    reason_seconds: Counter = field(default_factory=Counter)
    width_limit: int | None = None
    generation_limit: int | None = None
    replays: int = 0
    is_booting: bool = False
    failed_links: set = field(default_factory=set)
    link_errors: Counter = field(default_factory=Counter)
    """Counts by kind and link."""
    fabric_state: int = COMPLETED
    fabric_status: int = 0
    fabric_health: int | None = None
    fabric_summary: int | None = None
    recovery_action: int = 0
    corrected: int = 0
    uncorrected: int = 0
    earlier_corrected: int = 0
    earlier_uncorrected: int = 0
    """Errors from before the last reset."""
    repaired: int = 0
    """Rows remapped, or pages retired, after an uncorrectable error."""
    flags: set = field(default_factory=set)
    calls_that_need_reset: tuple = ()

    pcie_link = property(pcie_link)

    def has_driver(self, *release):
        return tuple(int(part) for part in self.driver.split(".")) >= release

    @property
    def links_up(self):
        if self.is_booting:
            return []
        return [link for link in self.board.links if link not in self.failed_links]

    @property
    def reasons(self):
        return self.load.reasons | self.slowdown_reasons


def all_answers(state):
    answers = _constants(state) | _memory_health(state) | _links(state) | _fabric(state)
    answers |= _activity(state) | moving_answers(state)
    return answers | dict.fromkeys(state.calls_that_need_reset, (16, None))


def _answer(value, *value_type):
    return REFUSED if value is None else (0, value, *value_type)


def _constants(state):
    board = state.board
    image, oem, ecc = board.inforom
    milliwatts = 1000 * board.limit_watts
    has_gpm = board.architecture >= HOPPER
    events = 0x8 | 0x4 | 0x10 | (0 if board.is_geforce else 0x3)
    answers = {
        "nvmlDeviceGetName": (0, board.model),
        "nvmlDeviceGetBrand": (0, 5 if board.is_geforce else 14),
        "nvmlDeviceGetArchitecture": (0, board.architecture),
        "nvmlDeviceGetPersistenceMode": (0, int(board.is_persistent)),
        "nvmlDeviceGetVbiosVersion": (0, board.vbios),
        "nvmlDeviceGetInforomImageVersion": (0, image),
        "nvmlDeviceGetInforomVersion 0": (0, oem),
        "nvmlDeviceGetInforomVersion 1": _answer(ecc),
        "nvmlDeviceGetSupportedEventTypes": (0, events | (0xC000 if state.has_driver(565) else 0)),
        "nvmlDeviceGetEnforcedPowerLimit": (0, milliwatts),
        "nvmlDeviceGetPowerManagementLimit": (0, milliwatts),
        "field 190": (0, milliwatts, UINT32),
        "nvmlDeviceGetMaxPcieLinkWidth": (0, 16),
        "nvmlDeviceGetMaxPcieLinkGeneration": (0, board.generation),
        "nvmlDeviceGetGpuMaxPcieLinkGeneration": (0, board.device_generation or board.generation),
        "nvmlDeviceGetMigMode": (0, int(bool(board.instances))) if board.can_mig else REFUSED,
        "nvmlGpmQueryDeviceSupport": (0, int(has_gpm)),
        "nvmlGpmSampleGet": (0, None) if has_gpm else REFUSED,
        "field 230": (0, state.recovery_action, UINT32) if state.has_driver(565) else REFUSED,
    }
    for kind in range(4):
        threshold = board.thresholds and board.thresholds[kind]
        answers[f"nvmlDeviceGetTemperatureThreshold {kind}"] = _answer(threshold)
        answers[f"field {193 + kind}"] = _answer(board.margins and board.margins[kind], INT32)
    return answers


def _activity(state):
    board, load = state.board, state.load
    width, generation = state.pcie_link
    memory = {"total": board.memory_mib, "reserved": board.reserved_mib, "used": load.used_mib}
    answers = {
        "nvmlDeviceGetMemoryInfo_v2": (0, {name: mib * MIB for name, mib in memory.items()}),
        "nvmlDeviceGetUtilizationRates": (0, {"gpu": load.util, "memory": load.memory_util}),
        "nvmlDeviceGetEncoderUtilization": (0, 0),
        "nvmlDeviceGetDecoderUtilization": (0, 0),
        "nvmlDeviceGetComputeRunningProcesses": (0, None),
        "nvmlDeviceGetProcessUtilization": (0, None),
        "nvmlDeviceGetClockInfo 1": (0, load.sm_mhz // (2 if state.slowdown_reasons else 1)),
        "nvmlDeviceGetClockInfo 2": (0, load.memory_mhz),
        "nvmlDeviceGetCurrentClocksEventReasons": (0, state.reasons),
        "nvmlDeviceGetPerformanceState": (0, load.pstate),
        "nvmlDeviceGetFanSpeed": _answer(load.fan),
        "nvmlDeviceGetCurrPcieLinkWidth": (0, width),
        "nvmlDeviceGetCurrPcieLinkGeneration": (0, generation),
        "nvmlDeviceGetPcieReplayCounter": (0, board.replays + state.replays),
        "field 94": (0, board.replays + state.replays, UINT32),
        "field 95": (0, 0, UINT32),
        "nvmlDeviceGetPcieThroughput 0": (0, 500 + 3000 * load.util),
        "nvmlDeviceGetPcieThroughput 1": (0, 500 + 9000 * load.util),
    }
    if board.instances:
        for call in ("UtilizationRates", "EncoderUtilization", "DecoderUtilization"):
            answers[f"nvmlDeviceGet{call}"] = REFUSED
        answers["nvmlDeviceGetProcessUtilization"] = REFUSED
        if not state.is_privileged:
            answers["nvmlDeviceGetMemoryInfo_v2"] = DENIED
            answers["nvmlDeviceGetComputeRunningProcesses"] = DENIED
    return answers | _metrics(state, load.util)


def _metrics(state, util):
    if state.board.architecture < HOPPER:
        return {}
    metrics = _METRICS | dict.fromkeys((60, 61), 1024 * len(state.links_up))
    return {f"metric {number}": (0, full * util / 100) for number, full in metrics.items()}


def instance_answers(state, instance):
    """In the captures, only the first GPU instance is at work."""
    is_busy = instance.gpu_instance == state.board.instances[0].gpu_instance
    used_mib = state.load.used_mib if is_busy else 9
    memory = {"total": instance.memory_mib * MIB, "reserved": 0, "used": used_mib * MIB}
    return _metrics(state, state.load.util if is_busy else 0) | {
        "nvmlDeviceGetName": (0, f"{state.board.model} MIG {instance.profile}"),
        "nvmlDeviceGetMemoryInfo_v2": (0, memory),
        "nvmlDeviceGetAttributes": (0, {"multiprocessorCount": instance.sms}),
        "nvmlDeviceGetComputeInstanceId": (0, instance.compute_instance),
        "nvmlDeviceGetGpuInstanceId": (0, instance.gpu_instance),
    }


def milliwatts(state):
    return round(1000 * state.load.watts * state.power_factor)


def _celsius(state):
    board = state.board
    if not state.slowdown_reasons & (SOFTWARE_THERMAL | HARDWARE_THERMAL):
        return state.load.celsius + state.extra_celsius
    # Software slows the GPU at its maximum operating temperature, and hardware a little above.
    kind = 1 if state.slowdown_reasons & HARDWARE_THERMAL else 3
    return board.thresholds[kind] if board.thresholds else board.margin_zero - board.margins[kind]


def moving_answers(state):
    """Return the answers that change as time passes."""
    board, celsius, power = state.board, _celsius(state), milliwatts(state)
    is_mislabelled = state.driver.startswith("545.")
    memory_type = INTEGER_MARKED_AS_DOUBLE if is_mislabelled else UINT32
    margin = _answer(board.margin_zero and board.margin_zero - celsius)
    energy = (0, int(state.millijoules))
    answers = {
        "nvmlDeviceGetPowerUsage": (0, power),
        "field 185": (0, power, UINT32) if board.architecture >= ADA else REFUSED,
        "field 186": (0, power, UINT32),
        "nvmlDeviceGetTotalEnergyConsumption": energy,
        "field 83": energy,
        "field 191": energy,
        "nvmlDeviceGetTemperature 0": (0, celsius),
        "nvmlDeviceGetMarginTemperature": margin if state.has_driver(570) else NO_FUNCTION,
        "field 82": _answer(state.load.memory_celsius, memory_type),
    }
    for number in REASON_FIELDS:
        seconds = state.reason_seconds[number] + (board.capped_seconds if number == 74 else 0)
        is_known = number in _REASON_FIELDS or state.has_driver(580, 82)
        answers[f"field {number}"] = (0, round(seconds * 1e9)) if is_known else REFUSED
    kib = int(state.link_kib)
    traffic = dict.fromkeys((138, 139, 140, 141), kib)
    if board.architecture >= BLACKWELL:
        traffic |= dict.fromkeys((202, 204), 1024 * kib)
    links_up = state.links_up
    for number, amount in traffic.items():
        answers |= _per_link(state, f"field {number} {{}}", dict.fromkeys(links_up, amount), True)
    return answers | dict.fromkeys(answers.keys() & state.calls_that_need_reset, (16, None))


def _per_link(state, question, values, has_total=False, value_type=UINT64):
    """Answer for the links in `values`, and refuse on the board's other ports."""
    answers = {
        question.format(port): _answer(values.get(port), value_type)
        for port in range(state.board.ports)
    }
    if has_total and answers:
        answers[question.format(ALL_LINKS)] = (0, sum(values.values())) if values else REFUSED
    return answers


def _links(state):
    board, up = state.board, state.links_up
    if not board.ports:
        return {"field 91": (0, 0, UINT32) if board.architecture >= ADA else REFUSED}
    states = {port: int(port in up) for port in range(board.ports)}
    remote = dict.fromkeys(up, 2 if board.is_switched else 0)
    in_use = {port: is_up for port, is_up in states.items() if port not in board.unused_ports}
    answers = {
        "field 91": (0, board.ports, UINT32),
        "field 147": (0, len(up) if board.is_switched else 0, UINT32),
        **_per_link(state, "nvmlDeviceGetNvLinkState {}", states),
        **_per_link(state, "field 165 {}", in_use, value_type=UINT32),
        **_per_link(state, "nvmlDeviceGetNvLinkRemoteDeviceType {}", remote),
    }
    errors = state.link_errors + Counter({("crc", 7): board.standing_crc_errors})
    if board.architecture >= BLACKWELL:
        counts = {number: dict.fromkeys(up, 0) for number in (206, 207, *range(209, 213), 219)}
        for kind, number in NVLINK5_ERRORS.items():
            counts[number] = {link: errors[kind, link] for link in up}
        counts[215] = {link: counts[213][link] + counts[214][link] for link in up}
        for number, values in counts.items():
            answers |= _per_link(state, f"field {number} {{}}", values, has_total=True)
        return answers
    for kind, (number, counter, legacy) in OLDER_LINK_ERRORS.items():
        values = {link: errors[kind, link] for link in up}
        answers |= _per_link(state, f"field {number} {{}}", values)
        answers |= _per_link(state, f"nvmlDeviceGetNvLinkErrorCounter {{}} {counter}", values)
        answers[f"field {legacy}"] = (0, sum(values.values())) if up else REFUSED
    answers["field 45"] = (0, 0) if up else REFUSED
    if board.architecture == HOPPER:
        answers |= {"field 38": REFUSED, "field 45": REFUSED}
        answers |= {"field 52": (0, 0), "field 59": (0, 0)}
    return answers


def _fabric(state):
    board = state.board
    identity, health, summary = REFUSED, REFUSED, REFUSED
    if board.architecture >= HOPPER:
        progress = (NOT_STARTED if state.is_booting else state.fabric_state) * board.has_fabric
        # Until a GPU has joined the fabric, all else is N/A (NVIDIA/gpu-operator#2511).
        has_joined = progress == COMPLETED and not state.fabric_status
        clique = board.clique * has_joined
        identity = (0, {"state": progress, "status": state.fabric_status, "cliqueId": clique})
        health = (0, {"healthMask": (state.fabric_health or board.fabric_health) * has_joined})
        summary = (
            0,
            {"healthSummary": (state.fabric_summary or board.fabric_summary) * has_joined},
        )
    return {
        "nvmlDeviceGetGpuFabricInfo": identity,
        "nvmlDeviceGetGpuFabricInfoV 2": health if state.has_driver(550) else NO_FUNCTION,
        "nvmlDeviceGetGpuFabricInfoV 3": summary if state.has_driver(580) else WRONG_VERSION,
    }


def _memory_health(state):
    board = state.board

    def flag(name):
        return int(name in state.flags)

    repairs = {"bChannelRepairPending": flag("channel"), "bTpcRepairPending": flag("tpc")}
    sram = {"bThresholdExceeded": flag("sram"), "aggregateUncParity": 5 * flag("sram")}
    has_sram_status = board.architecture >= AMPERE and not board.is_geforce
    answers = {
        "nvmlDeviceValidateInforom": (14 if flag("inforom") else 0, None),
        "nvmlDeviceGetRepairStatus": (0, repairs) if board.architecture >= AMPERE else REFUSED,
        "nvmlDeviceGetUnrepairableMemoryFlag_v1": (
            (0, flag("unrepairable")) if board.architecture >= HOPPER else REFUSED
        ),
        "nvmlDeviceGetSramEccErrorStatus": (
            ((0, sram) if state.is_privileged else DENIED) if has_sram_status else REFUSED
        ),
    }
    # The B200's capture with driver 580.105 lacks the flag that the GB200's with 580.173 has.
    for call, release in {
        "nvmlDeviceGetSramEccErrorStatus": (535,),
        "nvmlDeviceGetRepairStatus": (580,),
        "nvmlDeviceGetUnrepairableMemoryFlag_v1": (580, 173),
    }.items():
        if not state.has_driver(*release):
            answers[call] = NO_FUNCTION
    if board.is_geforce:
        return answers
    answers["nvmlDeviceGetEccMode"] = (0, {"current": 1, "pending": 1})
    answers["field 1"] = answers["field 2"] = (0, 1, UINT32)
    for number, arguments, count in (
        (3, "0 0", state.corrected),
        (4, "1 0", state.uncorrected),
        (5, "0 1", state.corrected + state.earlier_corrected + board.lifetime_corrected),
        (6, "1 1", state.uncorrected + state.earlier_uncorrected),
    ):
        answers[f"field {number}"] = (0, count)
        answers[f"nvmlDeviceGetTotalEccErrors {arguments}"] = (0, count)
    if board.architecture < AMPERE:
        answers["nvmlDeviceGetRetiredPagesPendingStatus"] = (0, flag("pending"))
        for number, value in enumerate((0, state.repaired, flag("pending")), 29):
            answers[f"field {number}"] = (0, value, UINT32)
    elif not board.instances:
        rows = {"corrRows": 0, "uncRows": state.repaired}
        rows |= {"isPending": flag("pending"), "failureOccurred": flag("remap_failed")}
        answers["nvmlDeviceGetRemappedRows"] = (0, rows)
        for number, value in enumerate(rows.values(), 142):
            answers[f"field {number}"] = (0, value, UINT32)
    return answers
