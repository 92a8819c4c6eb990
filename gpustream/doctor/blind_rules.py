"""Works out which default rules are blind, meaning that they cannot fire on this machine.

A rule on fields is blind if a field that it needs gives no value. A rule on an event is blind if
neither the kernel log nor the driver can report that event.
"""

import contextlib
import stat
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from gpustream.alerts.conditions.diagnosis import DiagnosisRule
from gpustream.alerts.port_rules import RDMA_SOURCE_RULES
from gpustream.alerts.rules import Rule
from gpustream.doctor.report import BlindRule
from gpustream.drivers.protocol import driver_class
from gpustream.errors import GpustreamError, describe
from gpustream.fields.catalog import CATALOG, SETS
from gpustream.sources.kernel_log.kmsg import Kmsg
from gpustream.sources.kernel_log.tail import Tail
from gpustream.transforms.health.options import HealthOptions

# An event comes from the kernel log, for either vendor, unless these tables say otherwise.
_EVENTS_OF_THE_AGENT = ("driver_crash",)
_EVENTS_NEVER_LOGGED = ("ecc",)
_EVENTS_FROM_THE_LIBRARY = {
    "nvml": ("xid", "ecc", "gpu_unavailable"),
    "amdsmi": ("gpu_reset",),
}
_EVENTS_OF_ONE_VENDOR = {
    **dict.fromkeys(("xid", "sxid", "ecc", "driver_mismatch", "driver_error"), "nvml"),
    **dict.fromkeys(("ring_timeout", "ring_reset", "compute_hang", "gpu_reset"), "amdsmi"),
    **dict.fromkeys(("ras", "bad_pages", "overheat", "page_fault", "smu_hang"), "amdsmi"),
}
# These are prefixes of field names.
_HIDDEN_BY_MIG = ("gpu_util", "memory_util", "row_remap", "remapped_rows")
_OF_NVLINKS = ("nvlink", "link", "interconnect_links")
_NEEDING_ECC = ("ecc_", "row_remap", "remapped_rows")
# For each newer field, this gives the first NVIDIA driver that has it, and an older field that
# shows whether the board would support it.
_NEWER_FIELDS = {
    "recovery_action": (565, "temperature_celsius"),
    "channel_repair_pending": (580, "row_remap_failed"),
    "tpc_repair_pending": (580, "row_remap_failed"),
}


class Cause(NamedTuple):
    """This says why a rule is blind, and what would fix that. It fills in a `BlindRule`."""

    kind: Literal["fixable", "no_such_part", "other_vendor"]
    why: str
    remedy: str | None = None
    field: str | None = None
    is_partial: bool = False


_OTHER_VENDOR = Cause("other_vendor", "it is for the other vendor's GPUs")
_NAME_A_LOG = "name the kernel's log, such as /dev/kmsg or /var/log/kern.log"
_REPORT_IT = "send the maintainers the file that `gpustream doctor --record FILE` writes"


class GpuFacts(NamedTuple):
    """This holds what is known of one GPU that can explain why a field or an event is missing."""

    name: str
    """This is the GPU's index, by which the report names it."""
    statuses: Mapping[str, str]
    """This maps each field, and `events`, to its status, such as `ok` or `denied`."""
    has_mig: bool = False
    is_ecc_off: bool = False
    is_asleep: bool = False
    driver_version: str = ""
    misread: Collection[str] = ()
    """For these fields the vendor's tool has a value, but gpustream has none."""


async def kernel_log_problem(path: Path) -> Cause | None:
    """Open the log as the `kernel_log` source would. Return why that fails, or None if it works."""
    try:
        if stat.S_ISCHR(mode := path.stat().st_mode):  # noqa: ASYNC240
            log = Kmsg(path, None, None, True)
            try:
                await log.read()
            finally:
                log.close()
        elif not stat.S_ISFIFO(mode):  # Opening a pipe could take lines from a running agent.
            with contextlib.closing(Tail(path, None, "end")) as text_log:
                if doubt := text_log.doubt():
                    return Cause("fixable", doubt, _NAME_A_LOG)
    except GpustreamError as refusal:
        return Cause("fixable", str(refusal), _NAME_A_LOG)
    except OSError as error:
        if isinstance(error, PermissionError) and path.parent == Path("/dev"):
            remedy = "run as root or with CAP_SYSLOG (in a container, --cap-add SYSLOG)"
        elif isinstance(error, PermissionError):
            remedy = "add the user to the group that may read it, which is often adm"
        else:
            remedy = (
                "give a container --device /dev/kmsg --cap-add SYSLOG, or set the `path` of the "
                "source `kernel_log` to a text log, and name it here with --kernel-log"
            )
        return Cause("fixable", f"the kernel log cannot be read ({describe(error)})", remedy)
    return None


def blind_rules(driver: str, gpus: list[GpuFacts], log_problem: Cause | None) -> list[BlindRule]:
    """Return an entry for each default rule and each cause that blinds it, with the GPUs
    affected."""
    found: dict[tuple[str, Cause], list[str]] = defaultdict(list)
    for rule in HealthOptions().tuned():
        if rule in RDMA_SOURCE_RULES or rule.event == "nic_error":  # These are about no GPU.
            continue
        for gpu in gpus:
            if rule.event:
                causes = _causes_for_event(rule.event, driver, gpu, log_problem)
            elif isinstance(rule, DiagnosisRule):
                causes = _causes_for_any_field(rule, driver, gpu)
            else:
                causes = _causes_for_fields(rule, driver, gpu)
            for cause in causes:
                found[rule.name, cause].append(gpu.name)
    return [BlindRule(rule, indexes, *cause) for (rule, cause), indexes in found.items()]


def _causes_for_event(event: str, driver: str, gpu: GpuFacts, log: Cause | None) -> list[Cause]:
    """Return why an event cannot be seen, or an empty list if any way of reporting it works."""
    if event in _EVENTS_OF_THE_AGENT:
        return []
    if _EVENTS_OF_ONE_VENDOR.get(event, driver) != driver:
        return [_OTHER_VENDOR]
    ways = [] if event in _EVENTS_NEVER_LOGGED else [log]
    if event in _EVENTS_FROM_THE_LIBRARY[driver]:
        ways.append(_cause_for_library_events(gpu.statuses.get("events")))
    if event == "ecc":
        ways = [_cause_for_field("ecc_uncorrectable_errors", driver, gpu) or ways[0]]
    return [cause for cause in ways if cause] if all(ways) else []


def _cause_for_library_events(status: str | None) -> Cause | None:
    """Return why the vendor's library reports no events, or None if it does report them."""
    if status == "ok":
        return None
    if status == "unsupported":
        return Cause("no_such_part", "the driver reports no events for this board")
    if status == "denied":
        remedy = "run as root, or as a user in the groups video and render"
        return Cause("fixable", "the driver denies this user its events", remedy)
    return Cause("fixable", "listening to the driver's events fails", _REPORT_IT)


def _causes_for_fields(rule: Rule, driver: str, gpu: GpuFacts) -> list[Cause]:
    """Return why a rule that needs all of its fields is blind, or an empty list if it is not."""
    fields = rule.fields()
    if rule.when and rule.when.otherwise and gpu.statuses.get(rule.when.field) != "ok":
        fields["when", "field"] = rule.when.otherwise.field
    # A field that is not in the catalog is derived by `health`, and is not read from the GPU.
    names = [name for name in fields.values() if name in CATALOG and name != "up"]
    causes = [cause for name in names if (cause := _cause_for_field(name, driver, gpu))]
    # Fixing one field would not help if the board lacks another, so that cause alone is reported.
    unfixable = [cause for cause in causes if cause.kind != "fixable"]
    return unfixable[:1] or causes


def _causes_for_any_field(rule: DiagnosisRule, driver: str, gpu: GpuFacts) -> list[Cause]:
    """Return why a rule that fires on any one of its fields is wholly or partly blind.

    Each field shows a different fault, so a missing field is reported even if the others work.
    """
    names = [name for name in rule.any_of if name in SETS["default"]]
    causes = [cause for name in names if (cause := _cause_for_field(name, driver, gpu))]
    fixable = [cause for cause in causes if cause.kind == "fixable"]
    if len(causes) < len(names):
        return [cause._replace(is_partial=True) for cause in fixable]
    return fixable or [cause for cause in causes if cause.kind == "no_such_part"][:1] or causes[:1]


def _cause_for_field(name: str, driver: str, gpu: GpuFacts) -> Cause | None:
    """Return why a field gives no value on this GPU, or None if it gives one."""
    if gpu.statuses.get(name) == "ok":
        return None
    return _why_no_value(name, driver, gpu)._replace(field=name)


def _why_no_value(name: str, driver: str, gpu: GpuFacts) -> Cause:
    """Return the most specific explanation for a field that gives no value."""
    status = gpu.statuses.get(name)
    if name not in driver_class(driver).fields:
        return _OTHER_VENDOR
    if name in gpu.misread:
        return Cause("fixable", "gpustream misses a value that the tool has", _REPORT_IT)
    if status == "denied":
        remedy = "run as root"
        if gpu.has_mig:
            remedy += "; a container needs CAP_SYS_ADMIN and NVIDIA_MIG_MONITOR_DEVICES=all"
        return Cause("fixable", "the driver denies this user a value", remedy)
    if status == "needs_reset":
        return Cause("fixable", "the driver refuses a value until a reset", "reset the GPU")
    if status is None and gpu.is_asleep:
        return Cause("fixable", "the GPU is asleep", "run doctor again while a program uses it")
    if status is None:  # The driver withholds what it cannot trust, such as an MI100's energy.
        return Cause("no_such_part", "this board gave no usable value")
    if status != "unsupported":
        return Cause("fixable", "a call into the driver fails", _REPORT_IT)
    if gpu.is_ecc_off and name.startswith(_NEEDING_ECC):
        return Cause("fixable", "ECC is turned off", "run `nvidia-smi -e 1`, and reboot")
    if gpu.has_mig and name.startswith(_OF_NVLINKS):
        return Cause("no_such_part", "MIG is on, so the GPU uses no NVLink")
    if gpu.has_mig and name.startswith(_HIDDEN_BY_MIG):
        remedy = "turn MIG off where it is not needed, with `nvidia-smi -mig 0`"
        return Cause("fixable", "MIG is on, and the driver then hides a value", remedy)
    major = gpu.driver_version.partition(".")[0]
    needed, older_field = _NEWER_FIELDS.get(name, (0, ""))
    if major.isdecimal() and int(major) < needed and gpu.statuses.get(older_field) == "ok":
        why = f"driver {gpu.driver_version} is too old"
        return Cause("fixable", why, f"install driver {needed} or later")
    return Cause("no_such_part", "this board does not report the value")
