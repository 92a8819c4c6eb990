"""Events through the real bindings, in the whole agent."""

from tests.standins import nvml as codes
from tests.support.agent import gpustream
from tests.support.logs import append, xid

STDOUT = [{"type": "stdout"}]


def events(agent, count):
    agent.wait_for(lambda: len(agent.records("event")) >= count)
    return [
        (e["tags"].get("index"), e["tags"]["event"], e["tags"]["code"])
        for e in agent.records("event")
    ]


def test_nvml(nvml, start):
    nvml.gpus[0].event_types.value = codes.XID
    nvml.gpus[2].registered.code = codes.NO_PERMISSION
    agent = start(sources=[{"type": "nvml"}], sinks=STDOUT)
    gpu = nvml.gpus[1]
    gpu.raise_event(codes.XID, 94, gpu_instance=5)
    gpu.raise_event(codes.ECC_UNCORRECTED)
    gpu.raise_event(codes.UNAVAILABLE, 79)
    gpu.raise_event(codes.XID, 79)
    gpu.raise_event(codes.UNAVAILABLE)
    assert events(agent, 4) == [
        ("1", "xid", "94"),
        ("1", "ecc", "uncorrectable"),
        ("1", "xid", "79"),
        ("1", "gpu_unavailable", "driver"),
    ]
    first = agent.records("event")[0]
    assert (first["tags"]["id"], first["values"]["gpu_instance"]) == (codes.uuid(1), 5)
    nvml.gpus[0].raise_event(codes.XID, 999)
    assert events(agent, 5)[-1] == ("0", "xid", "999")
    agent.wait_for_log("permission denied on GPU 2: events")
    assert not gpu.registered.value & codes.CLOCK


def test_a_wait_that_fails_is_blindness_and_a_lost_gpu_deafens_no_other(nvml, start):
    rules = [{"type": "threshold", "rules": [{"name": "r", "event": "sxid"}]}]
    agent = start(sources=[{"type": "nvml"}], transforms=rules, sinks=STDOUT)
    agent.wait_for(lambda: gpustream("alerts", "--check").returncode == 0)
    nvml.node.event_wait.code = codes.UNKNOWN
    agent.wait_for(lambda: "gives no events" in gpustream("alerts", "--check").stdout)
    nvml.node.event_wait.code = 0
    agent.wait_for(lambda: gpustream("alerts", "--check").returncode == 0)
    nvml.gpus[0].every_call.code = codes.GPU_LOST
    nvml.gpus[1].raise_event(codes.XID, 48)
    assert events(agent, 1) == [("1", "xid", "48")]


def test_events_can_be_turned_off_or_left_to_some_gpus(nvml, start):
    sources = [{"type": "nvml", "events": False}, {"type": "nvml", "name": "b", "gpus": [1]}]
    agent = start(sources=sources, sinks=STDOUT)
    nvml.gpus[1].raise_event(codes.XID, 48)
    assert events(agent, 1) == [("1", "xid", "48")]
    assert [bool(gpu.registered.value) for gpu in nvml.gpus] == [False, True, False]


def test_a_fault_in_both_the_driver_and_the_log_is_one_event(nvml, start, tmp_path):
    (log := tmp_path / "kern.log").touch()
    agent = start(sources=[{"type": "nvml"}, {"type": "kernel_log", "path": log}], sinks=STDOUT)
    agent.wait_for_samples(3)
    append(log, xid(48, "0000:1b:00"))
    events(agent, 1)
    nvml.gpus[1].raise_event(codes.XID, 48)
    nvml.gpus[1].raise_event(codes.XID, 63)
    assert events(agent, 2) == [("1", "xid", "48"), ("1", "xid", "63")]
    logged, reported = agent.records("event")
    assert logged["values"]["process"] == "python"
    assert logged["tags"]["id"] == reported["tags"]["id"] == codes.uuid(1)


def test_a_gpu_that_is_dead_or_gone_at_the_start_keeps_its_id(nvml, start, tmp_path):
    (log := tmp_path / "kern.log").touch()
    pipeline = {"sources": [{"type": "nvml"}, {"type": "kernel_log", "path": log}], "sinks": STDOUT}
    agent = start(**pipeline)
    agent.wait_for_samples(3)
    agent.stop()

    nvml.gpus[1].handle.code = codes.UNKNOWN
    agent = start(**pipeline)
    agent.wait_for_samples(3)
    assert [r["tags"]["id"] for r in agent.records() if not r["values"]["up"]][:1] == [
        codes.uuid(1)
    ]
    agent.stop()

    nvml.node.count.value = 2
    append(log, xid(79, "0000:1c:00"))
    agent = start(**pipeline)
    events(agent, 1)
    tags = agent.records("event")[0]["tags"]
    assert (tags["id"], "index" in tags) == (codes.uuid(2), False), "its index may be another's now"


def test_amdsmi(amd, start):
    amd.add().mi300()
    gpu = amd.add().mi300(bus=0x2A, uuid="a1ff74a1-0000-1000-80e9-00000000002a")
    agent = start(sources=[{"type": "amdsmi"}], sinks=STDOUT)
    for number in (2, 3, 4):
        gpu.raise_event(number, b"reset sequence number: 1")
    assert events(agent, 3) == [
        ("1", "throttle", "thermal"),
        ("1", "gpu_reset", "begun"),
        ("1", "gpu_reset", "ended"),
    ]
    assert agent.records("event")[0]["tags"]["serial"] == "692300000042"
