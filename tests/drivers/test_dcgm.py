"""The `dcgm` driver and source, against a stand-in host engine behind stand-in bindings."""

import re
import time

import pytest

import gpustream
from gpustream.drivers.poller import SLOW_SECONDS
from gpustream.fields.catalog import CATALOG
from tests.standins import dcgm as codes
from tests.standins import nvml as nvml_codes
from tests.standins.dcgm import BLANK, GPU, INSTANCE, SWITCH, SWITCH_ID
from tests.support.agent import driver_processes, write_pipeline
from tests.support.agent import gpustream as command
from tests.support.waiting import eventually, until
from tests.support.watching import of, survey

FIRST, THE_SWITCH = (GPU, 0), (SWITCH, SWITCH_ID)
# Each id's raw value, and what that is in gpustream's unit by DCGM's documented one.
CONVERTED = {
    252: (1024, "memory_used_bytes", 1_073_741_824),
    156: (123_456, "energy_joules", 123.456),
    150: (61, "temperature_celsius", 61.0),
    155: (250.5, "power_watts", 250.5),
    240: (1_500_000_000, "power_throttle_seconds", 1.5),
    254: (0.25, "memory_used_percent", 25.0),
    449: (3, "interconnect_bytes_per_second", 3_072_000.0),
    1002: (0.5, "sm_active_percent", 50.0),
    1009: (175_084, "pcie_tx_bytes_per_second", 175_084.0),
    390: (2, "retired_pages_correctable", 2),
    391: (3, "retired_pages_uncorrectable", 3),
    57: ("00000000:1A:00.0", "pci_address", "0000:1a:00.0"),
    85: ("92.00.36", "vbios_version", "92.00.36"),
}
SOURCE = {"type": "dcgm", "interval": "200ms"}
HEALTH = {"transforms": [{"type": "health"}], "sinks": [{"type": "stdout", "flush_interval": "0s"}]}


async def test_values_come_in_gpustreams_units_and_blanks_are_absent(host_engine):
    blanks = {100: BLANK, 101: BLANK + 1, 202: 0x7FFFFFF2, 157: 2.0**47 + 2, 164: BLANK + 3}
    blanks |= {1003: float("nan"), 140: 0, 53: "<<<NOT_SUPPORTED>>>"}
    host_engine.values[FIRST] = {field: row[0] for field, row in CONVERTED.items()} | blanks
    expected = {name: value for _, name, value in CONVERTED.values()} | {"retired_pages": 5}
    found = await survey("dcgm", "all", expected)
    tags, values = found["gpu", "0"]
    assert values == {"up": 1, "interconnect_links_up": 1} | expected
    assert all(type(value) is CATALOG[name].type for name, value in values.items())
    assert (tags["id"], tags["pci"], "serial" in tags) == (codes.uuid(0), "0000:1a:00.0", False)
    switch = found["nvswitch", ":05:00.0"][1]
    assert switch == {"up": 1, "switch_temperature_celsius": 45.0, "switch_reset_required": 0}


async def test_each_value_comes_once_with_the_engines_own_time(host_engine):
    async with gpustream.connect("dcgm") as gpus, gpus.watch(155, gpus=0, interval=0.05) as watch:
        await until(lambda: len(watch.since()) > 3)
        for watts in (1.0, 2.0):  # as from another client's faster watch
            host_engine.store(FIRST, 155, watts)
        wanted = len(watch.since()) + 9
        await until(lambda: any(s.values.get("power_watts") == 2.0 for s in watch.since()))
        await until(lambda: len(watch.since()) >= wanted)
        ours = [(s.time_us, s.values["power_watts"]) for s in watch.since() if len(s.values) > 1]
    assert ours == sorted(host_engine.series[FIRST, 155])[: len(ours)]
    assert {1.0, 2.0} < {watts for _, watts in ours}


async def test_two_watches_keep_their_own_fields_and_paces(host_engine):
    async with (
        gpustream.connect("dcgm") as gpus,
        gpus.watch("power_watts", gpus=0, interval=0.02) as fast,
        gpus.watch("temperature_celsius", gpus=0, interval=0.2) as slow,
    ):
        await until(lambda: sum(len(sample.values) == 2 for sample in slow.since()) > 3)
        fast.unwatch()
        await until(lambda: host_engine.watched() == {(FIRST, 150)})
        slow.unwatch()
        await until(lambda: not host_engine.watched())
    assert len(fast.since()) > len(slow.since())
    assert {name for sample in fast.since() for name in sample.values} == {"up", "power_watts"}


async def test_a_field_from_outside_the_catalog_passes_through(host_engine):
    host_engine.values[FIRST] |= {102: 1545, 159: 92, 1017: 0.25}
    host_engine.values[THE_SWITCH][705] = 7
    fields = ["DCGM_FI_DEV_VIDEO_CLOCK", 159, "dcgm_fi_prof_nvdec0_active", 705, 1100]
    found = await survey("dcgm", fields)
    assert found["gpu", "0"][1] == {
        "up": 1,
        "dcgm_fi_dev_video_clock": 1545,
        "dcgm_fi_dev_shutdown_temp": 92,
        "dcgm_fi_prof_nvdec0_active": 0.25,
    }
    assert found["nvswitch", ":05:00.0"][1] == {"up": 1, "dcgm_fi_dev_nvswitch_power_vdd": 7}
    with pytest.raises(gpustream.UnknownName, match="this version of DCGM does not have it"):
        await survey("dcgm", "DCGM_FI_DEV_NOTHING")


@pytest.mark.parametrize("version", ["3", "4"])
async def test_a_switchs_links(host_engine, monkeypatch, version):
    monkeypatch.setenv("DCGM_STANDIN_VERSION", version)
    host_engine.link_bits = 8 if version == "3" else 16
    host_engine.add_link(1, {784: 4, 785: 5, 787: 6, 780: 900})
    host_engine.values[FIRST][497] = 8
    found = await survey("dcgm", ["links", 780], ["link_replay_errors"])
    tags, values = found["link", ":05:00.0/1"]
    assert (tags["parent"], tags["link_id"]) == ("0000:05:00.0", "1")
    errors = {"link_replay_errors": 4, "link_recovery_errors": 5, "link_crc_errors": 6}
    traffic = {"dcgm_fi_dev_nvswitch_link_throughput_tx": 900}
    assert values == {"up": 1, "link_active": 1} | errors | traffic
    assert found["link", ":05:00.0/2"][1] == {"up": 1, "link_active": 0}
    assert found["link", "/0"][1] == {"up": 1, "link_active": 1, "link_crc_errors": 8}


async def test_hoppers_link_errors_are_the_sum_over_its_links(host_engine):
    def totals():
        return [one.values[name] for one in watch.since() if name in one.values]

    name, host_engine.model = "nvlink_recovery_errors", "NVIDIA H100 80GB HBM3"
    host_engine.values[FIRST] |= {439: 0, 430: 1, 470: 20, 493: 300}
    async with gpustream.connect("dcgm") as gpus, gpus.watch(name, gpus=0, interval=0.05) as watch:
        await until(totals)
        host_engine.values[FIRST] |= {470: BLANK, 493: 400}  # Link 7 has gone down.
        for field in (470, 493):
            host_engine.store(FIRST, field, host_engine.values[FIRST][field])
        await until(lambda: totals()[-1] != 321)
    assert set(totals()) == {321, 421}


async def test_other_gpus_are_spared_the_counters_of_each_link(host_engine):
    async with gpustream.connect("dcgm") as gpus, gpus.watch("errors", gpus=0):
        watched = {field for _, field in host_engine.watched()}
    assert 439 in watched and 430 not in watched


async def test_a_mig_instance_has_its_profiling_fields_and_not_its_gpus_power(host_engine):
    host_engine.instances[14] = 1, 3
    host_engine.values[INSTANCE, 14] = {50: "2g.20gb", 1002: 0.75, 252: 10, 155: 251.5}
    found = await survey("dcgm", ["default", "sm_active_percent"], ["sm_active_percent"])
    tags, values = found["mig", "1/3"]
    assert (tags["parent"], tags["profile"]) == (codes.uuid(1), "2g.20gb")
    assert values == {"up": 1, "sm_active_percent": 75.0, "memory_used_bytes": 10_485_760}


async def test_one_field_that_is_refused_or_spoils_its_group_costs_no_other(host_engine, caplog):
    host_engine.values[FIRST] |= {1002: 0.5, 825: 7}
    host_engine.unwatchable[1016] = codes.NO_PROFILING
    host_engine.spoilers |= {449, 203}
    fields = ["default", "profiling", 449, 825]
    wanted = ["sm_active_percent", "power_watts", "dcgm_fi_dev_nvlink_tx_bandwidth_l0"]
    values = (await survey("dcgm", fields, wanted))["gpu", "0"][1]
    assert values.keys().isdisjoint({"gpu_util_percent", "integer_active_percent"})
    assert "WARNING" not in caplog.text


async def test_a_gpu_that_gives_only_blanks_is_down(host_engine):
    async with gpustream.connect("dcgm") as gpus, gpus.watch(100, interval=0.02) as watch:
        host_engine.values[FIRST][150] = BLANK
        await until(lambda: [s.values["up"] for s in of(watch, "gpu")] == [0, 1])
        host_engine.values[FIRST][150] = 60
        await until(lambda: [s.values["up"] for s in of(watch, "gpu")] == [1, 1])


@pytest.mark.parametrize("delay", [0, 2 * SLOW_SECONDS])
async def test_it_takes_few_groups_and_destroys_them_itself(host_engine, monkeypatch, delay):
    def answer(client, name, *arguments):
        time.sleep(delays.pop(name, 0))
        return promptly(client, name, *arguments)

    promptly, delays = host_engine._answer, {"since": delay}
    monkeypatch.setattr(host_engine, "_answer", answer)
    monkeypatch.setattr("gpustream.drivers.process.GRACE_SECONDS", 60)
    for number in range(2, 8):
        host_engine.values[GPU, number] = {150: 60}
    async with gpustream.connect("dcgm") as gpus, gpus.watch("all", interval=60):
        assert len(host_engine.groups) == len(host_engine.field_groups) == 4
        delays["unwatch"] = delay  # by when a process that does not wait has gone
    eventually(lambda: hasattr(host_engine, "left_behind"))
    assert host_engine.left_behind == 0


def test_xids_and_sxids_become_events_once_and_alerts(host_engine, start):
    host_engine.store(FIRST, 230, 48, codes.now_us() - 10**6)  # before the agent's time
    agent = start(sources=[SOURCE], **HEALTH)
    agent.wait_for(lambda: {(FIRST, 230), (THE_SWITCH, 856)} <= host_engine.watched())
    host_engine.store(THE_SWITCH, 856, 0)
    host_engine.store(THE_SWITCH, 857, 12028)
    host_engine.store(FIRST, 230, 13, first_us := codes.now_us())
    agent.wait_for(lambda: len(agent.records("event")) == 2)
    host_engine.store((GPU, 1), 230, 79, first_us + 1)  # as late as one from the kernel log
    for _ in range(3):  # as DCGM does while the switch shows it
        host_engine.store(THE_SWITCH, 856, 99999)
    agent.wait_for(lambda: len(agent.records("event")) >= 4)
    agent.wait_for_samples(30)
    assert {event["values"]["count"] for event in agent.records("event")} == {1}
    events = {(e["tags"]["event"], e["tags"]["code"]): e for e in agent.records("event")}
    assert len(agent.records("event")) == len(events) == 4
    assert events["xid", "13"]["time_us"] == first_us
    critical = [a["tags"] for a in agent.records("alert") if a["tags"]["severity"] == "critical"]
    assert [(tags["id"], tags["code"]) for tags in critical] == [
        (codes.uuid(1), "79"),
        ("0000:05:00.0", "99999"),
    ]


def test_an_xid_of_a_mig_instance_is_its_gpus(host_engine, start):
    host_engine.instances[14] = 1, 3
    agent = start(sources=[SOURCE], **HEALTH)
    agent.wait_for(lambda: ((5, 14), 230) in host_engine.watched())
    host_engine.store((5, 14), 230, 94)
    [event] = agent.wait_for(lambda: agent.records("event"))
    assert (event["tags"]["id"], event["tags"]["code"]) == (codes.uuid(1), "94")


async def test_polls_with_nothing_new_take_no_gpu_down(host_engine):
    async with (
        gpustream.connect("dcgm") as gpus,
        gpus.watch("default", interval=60),
        gpus.watch(100, interval=0.02) as watch,
    ):
        host_engine.values[FIRST][100] = 1410
        await until(lambda: len(watch.since()) > 10)
    assert {sample.values["up"] for sample in watch.since()} == {1}


async def test_ending_one_watch_on_a_switch_leaves_the_others(host_engine):
    async with gpustream.connect("dcgm") as gpus, gpus.watch(858, interval=0.05):
        (await gpus.watch(864, interval=0.1)).unwatch()
        await until(lambda: {f for e, f in host_engine.watched() if e == THE_SWITCH} == {858})


def test_an_engine_that_reads_no_gpu_is_to_blame_and_loses_no_xid(host_engine, start):
    agent = start(sources=[SOURCE], **HEALTH)
    agent.wait_for_samples(6)
    with host_engine.lock:
        for gpu in range(2):
            host_engine.values[GPU, gpu] = dict.fromkeys((150, 155, 203), BLANK)
    [alert] = agent.wait_for(lambda: agent.records("alert"))
    assert alert["tags"]["rule"] == "source_down"
    assert "only blanks for every GPU" in alert["values"]["message"]
    host_engine.store(FIRST, 230, 119)
    agent.wait_for(lambda: [a for a in agent.records("alert") if a["tags"]["rule"] == "xid"])
    assert {alert["tags"]["rule"] for alert in agent.records("alert")} == {"source_down", "xid"}


def test_an_xid_that_nvml_and_dcgm_both_report_is_one_event(host_engine, nvml, start):
    agent = start(sources=[{"type": "nvml", "interval": "200ms"}, SOURCE], **HEALTH)
    agent.wait_for(lambda: (FIRST, 230) in host_engine.watched())
    agent.wait_for_samples(30)
    host_engine.store(FIRST, 230, 31)
    nvml.gpus[0].raise_event(nvml_codes.XID, 31)
    host_engine.store(FIRST, 230, 119)
    agent.wait_for(lambda: any(e["tags"]["code"] == "119" for e in agent.records("event")))
    agent.stop()
    assert sorted((e["tags"]["code"], e["values"]["count"]) for e in agent.records("event")) == [
        ("119", 1),
        ("31", 1),
    ]


def test_a_restart_of_the_engine_is_a_warning_and_no_gpu_is_down(host_engine, start):
    agent = start(sources=[SOURCE], **HEALTH)
    agent.wait_for_samples(6)
    host_engine.__exit__()
    agent.wait_for(lambda: agent.records("alert"))
    host_engine.__enter__()
    agent.wait_for(lambda: len(agent.records("alert")) == 2)
    agent.wait_for_samples(6)
    assert [(a["tags"]["rule"], a["values"]["state"]) for a in agent.records("alert")] == [
        ("source_down", "firing"),
        ("source_down", "resolved"),
    ]
    assert {sample["values"]["up"] for sample in agent.records("sample")} == {1}
    assert len(host_engine.groups) == 4


def test_an_xid_from_while_the_driver_process_was_away_is_not_lost(host_engine, start):
    agent = start(sources=[SOURCE], **HEALTH)
    agent.wait_for(lambda: (FIRST, 230) in host_engine.watched())
    host_engine.store(FIRST, 230, 13)
    agent.wait_for(lambda: agent.records("event"))
    driver_processes(agent.process.pid)[0].kill()
    host_engine.store(FIRST, 230, 48)
    agent.wait_for(lambda: any(a["tags"].get("code") == "48" for a in agent.records("alert")))
    xids = [e["tags"]["code"] for e in agent.records("event") if e["tags"]["event"] == "xid"]
    assert xids == ["13", "48"]


def test_an_engine_with_no_groups_left_is_not_taken_for_healthy_gpus(host_engine, start):
    host_engine.groups.update({-number: (None, str(number), []) for number in range(62)})
    agent = start(sources=[SOURCE], **HEALTH)
    agent.wait_for_log("are its 64 groups in use?")
    agent.wait_for(lambda: agent.records("alert"))
    assert not agent.records("sample")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"bindings": "."}, "bindings are not in"),
        ({}, r"no host engine .* answers at 127\.0\.0\.1"),
    ],
)
def test_what_is_missing_is_named(host_engine, tmp_path, options, said):
    host_engine.__exit__()
    source = SOURCE | {"required": True} | options
    done = command("run", write_pipeline(tmp_path, sources=[source], sinks=HEALTH["sinks"]))
    host_engine.__enter__()
    assert done.returncode == 1
    assert re.search(said, done.stderr)
