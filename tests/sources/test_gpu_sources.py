from itertools import pairwise

import pytest

from tests.standins.nvml import UNKNOWN
from tests.support.agent import gpustream, write_pipeline

STDOUT = [{"type": "stdout"}]


def simulate(start, **options):
    source = {"type": "simulated", "count": 2, "interval": "20ms"} | options
    agent = start(sources=[source], sinks=STDOUT)
    agent.wait_for_samples(25 * source["count"])
    agent.stop()
    return agent.records()


def test_one_sample_per_gpu_and_poll_holds_all_its_due_watches(nvml, start):
    fast = {"fields": ["power_instant_watts"], "interval": "20ms", "gpus": [1]}
    source = {"type": "nvml", "gpus": [0, 1], "fields": ["power_watts"], "interval": "100ms"}
    agent = start(sources=[source | {"watches": [fast]}], sinks=STDOUT)
    agent.wait_for_samples(40)
    assert agent.stop() == 0
    assert {(r["tags"]["index"], *r["values"]) for r in agent.records()} == {
        ("0", "up", "power_watts"),
        ("1", "up", "power_watts", "power_instant_watts"),
        ("1", "up", "power_instant_watts"),
    }


def test_sources_on_one_driver_share_it_and_repeat_nothing(nvml, start):
    common = {"gpus": [0], "interval": "20ms"}
    sources = [
        {"type": "auto", "fields": ["power_watts"], **common},
        {"type": "nvml", "fields": ["power_watts", "sm_clock_mhz"], **common},
    ]
    agent = start(sources=sources, sinks=STDOUT)
    agent.wait_for_samples(40)
    agent.stop()
    records = agent.records()
    assert nvml.node.init.calls == 1
    assert all(a["time_us"] < b["time_us"] for a, b in pairwise(records))
    assert list(records[-1]["values"]) == ["up", "power_watts", "sm_clock_mhz"]
    assert len(records) <= nvml.gpus[0].power.calls < 1.5 * len(records)


def test_a_gpu_that_is_not_there(nvml, tmp_path):
    nvml.gpus[2].handle.code = UNKNOWN
    pipeline = write_pipeline(tmp_path, sources=[{"type": "nvml", "gpus": [0, 7]}], sinks=STDOUT)
    done = gpustream("run", pipeline)
    assert (done.returncode, done.stdout) == (1, "")
    assert "there is no GPU '7'; this node has 0 (GPU-" in done.stderr
    assert "2 (no UUID; is it lost?)" in done.stderr


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_simulated_records_say_so(start, vendor):
    records = simulate(start, vendor=vendor)
    assert {(r["tags"]["simulated"], r["tags"]["vendor"]) for r in records} == {("true", vendor)}
    assert ("xgmi_correctable_errors" in records[0]["values"]) == (vendor == "amd")
    assert len({record["values"]["power_watts"] for record in records}) > 2


def test_the_seed_fixes_the_gpus(start):
    first, again, other = (simulate(start, seed=seed)[0] for seed in (1, 1, 2))
    for part, key in (("tags", "id"), ("values", "memory_used_bytes")):
        assert first[part][key] == again[part][key] != other[part][key]


@pytest.mark.parametrize("values", [{"power_watts": 350}, {}])
def test_simulated_energy_is_the_integral_of_power(start, values):
    first, *_, last = records = simulate(start, count=1, values=values)
    watts = [record["values"]["power_watts"] for record in records]
    joules = last["values"]["energy_joules"] - first["values"]["energy_joules"]
    mean = joules / (last["time_us"] - first["time_us"]) * 1e6
    assert min(watts) * 0.98 < mean < max(watts) * 1.02
    assert not values or set(watts) == {350.0}


def test_simulated_faults(start):
    faults = [
        {"at": "1s", "gpu": 0, "xid": 79},
        {"gpu": 1, "hang": True},
        {"gpu": 2, "ecc": 2},
        {"gpu": 2, "xid": 13},
        {"gpu": 3, "lost": True},
    ]
    source = {"type": "simulated", "count": 4, "interval": "50ms", "faults": faults}
    agent = start(sources=[source | {"fields": "ecc_uncorrectable_errors"}], sinks=STDOUT)
    expected = {"0": {"up": 0}, "1": {"up": 0}, "3": {"up": 0}}
    expected["2"] = {"up": 1, "ecc_uncorrectable_errors": 2}
    agent.wait_for(
        lambda: {r["tags"]["index"]: r["values"] for r in agent.records("sample")} == expected
    )
    assert agent.stop() == 0
    assert [
        (e["tags"]["index"], e["tags"]["code"], e["tags"]["severity"], e["values"]["action"])
        for e in agent.records("event")
    ] == [("2", "13", "warning", "restart_app"), ("0", "79", "critical", "reboot_node")]


def test_a_burst_of_xids_can_be_rehearsed(start):
    source = {"type": "simulated", "faults": [{"xid": 13, "count": 20, "every": "10ms"}]}
    agent = start(sources=[source], sinks=[{"type": "stdout", "records": "event"}])
    agent.wait_for(lambda: sum(one["values"]["count"] for one in agent.records()) == 20)
