"""Which default rules cannot fire, and why."""

import os

import pytest

from gpustream.alerts.rules import Rule
from gpustream.doctor import blind_rules as module
from gpustream.doctor.blind_rules import Cause, GpuFacts, blind_rules, kernel_log_problem
from gpustream.drivers.protocol import driver_class
from gpustream.faults.catalog import table
from gpustream.fields.catalog import CATALOG
from gpustream.transforms.health import options as health_options

NO_LOG = Cause("fixable", "the kernel log cannot be read", "run as root")


def blind(changes=(), driver="nvml", log=None, **facts):
    """The rules that are blind on a GPU whose fields all work, but for the `changes`."""
    statuses = dict.fromkeys(CATALOG, "unsupported")
    statuses |= dict.fromkeys((*driver_class(driver).fields, "events"), "ok") | dict(changes)
    found = blind_rules(driver, [GpuFacts("0", statuses, **facts)], log)
    return {one.rule: one for one in found if one.kind != "other_vendor"}


@pytest.mark.parametrize("driver", ["nvml", "amdsmi"])
def test_nothing_is_blind_where_everything_works(driver):
    assert blind(driver=driver) == {}


@pytest.mark.parametrize(
    ("status", "facts", "kind", "words"),
    [
        ("unsupported", {}, "no_such_part", "does not report"),
        ("unsupported", {"has_mig": True}, "fixable", "nvidia-smi -mig 0"),
        ("unsupported", {"is_ecc_off": True}, "fixable", "nvidia-smi -e 1"),
        ("unsupported", {"misread": {"row_remap_failed"}}, "fixable", "gpustream misses"),
        ("denied", {}, "fixable", "run as root"),
        ("denied", {"has_mig": True}, "fixable", "NVIDIA_MIG_MONITOR_DEVICES"),
        ("needs_reset", {}, "fixable", "reset the GPU"),
        (None, {"is_asleep": True}, "fixable", "asleep"),
        ("failed", {}, "fixable", "--record"),
    ],
)
def test_a_field_that_gives_nothing_blinds_its_rule(status, facts, kind, words):
    rule = blind({"row_remap_failed": status}, **facts)["row_remap_failed"]
    assert (rule.kind, rule.field) == (kind, "row_remap_failed")
    assert words in f"{rule.why} {rule.remedy}"
    assert (rule.remedy is None) == (kind == "no_such_part")


def test_a_rule_is_blind_without_its_condition_unless_it_has_another():
    rules = blind({"gpu_util_percent": "unsupported"}, has_mig=True)
    assert "energy_frozen" in rules
    assert "power_frozen" not in rules


def test_a_rule_on_several_flags_is_partly_blind_while_one_of_them_works():
    assert blind({"sram_threshold_exceeded": "unsupported"}) == {}
    assert blind({"sram_threshold_exceeded": "denied"})["memory_worn"].is_partial
    both = dict.fromkeys(("sram_threshold_exceeded", "memory_unrepairable"), "unsupported")
    rule = blind(both)["memory_worn"]
    assert (rule.kind, rule.is_partial) == ("no_such_part", False)


def test_a_newer_driver_is_advised_only_for_a_board_that_would_gain_by_it():
    flags = ("channel_repair_pending", "tpc_repair_pending", "page_retirement_pending")
    lacking = dict.fromkeys(flags, "unsupported")
    assert "580" in blind(lacking, driver_version="570.86.15")["repair_pending"].remedy
    assert blind(lacking, driver_version="580.65")["repair_pending"].kind == "no_such_part"
    lacking["row_remap_failed"] = "unsupported"
    assert blind(lacking, driver_version="570.86.15")["repair_pending"].kind == "no_such_part"


def test_an_event_rule_is_blind_only_if_neither_the_log_nor_the_driver_can_tell():
    without_log = blind(log=NO_LOG)
    assert "sxid" in without_log
    assert without_log.keys().isdisjoint({"xid", "ecc_event", "driver_crash", "ring_timeout"})
    assert "ring_timeout" in blind(driver="amdsmi", log=NO_LOG)
    assert blind({"events": "denied"}).keys() == {"ecc_event"}
    assert "xid" in blind({"events": "denied"}, log=NO_LOG)


def test_a_new_default_rule_is_covered_without_a_change_here(monkeypatch):
    rules = Rule(name="fan", field="fan_speed_percent", above=99), Rule(name="news", event="news")
    monkeypatch.setattr(health_options, "DEFAULT_RULES", (*health_options.DEFAULT_RULES, *rules))
    assert {"fan", "news"} <= blind({"fan_speed_percent": "denied"}, log=NO_LOG).keys()


def test_the_events_that_are_named_here_exist():
    named = {*module._EVENTS_OF_ONE_VENDOR, *module._EVENTS_OF_THE_AGENT}
    named.update(*module._EVENTS_FROM_THE_LIBRARY.values())
    assert named <= table().keys()


async def test_the_kernel_log_is_tried_as_the_source_would_open_it(tmp_path):
    (log := tmp_path / "kern.log").touch()
    os.mkfifo(pipe := tmp_path / "pipe")
    assert await kernel_log_problem(log) is None
    assert await kernel_log_problem(pipe) is None
    log.write_text("root:x:0:0:root:/root:/bin/bash\n" * 10)
    assert "is not a kernel log" in (await kernel_log_problem(log)).why
    assert "--device /dev/kmsg" in (await kernel_log_problem(tmp_path / "none")).remedy
    # Some containers have /dev/null in the place of the log.
    (tmp_path / "kmsg").symlink_to(os.devnull)
    assert "does not give the kernel's log" in (await kernel_log_problem(tmp_path / "kmsg")).why
