"""`--record`, and the stand-in that loads a recording."""

import ctypes
import getpass
import json
import socket

import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpustream
from gpustream.doctor import recording
from gpustream.doctor.privacy import Anonymiser
from gpustream.doctor.raw_calls import CallDescriber
from gpustream.doctor.survey import ALL_FIELDS, Survey
from gpustream.transforms.health.transform import Health, HealthOptions
from tests.standins.nvml import NO_PERMISSION, UNKNOWN, uuid
from tests.standins.recorded import RecordedNode, read_recording
from tests.support.waiting import until

_IDENTIFIERS = (
    "board_part_number",
    *("device_uuid", "board_serial", "asic_serial", "chassis_serial", "platform_guid"),
    *("fabric_cluster_uuid", "fabric_clique_id", "tray_host_id"),
)
_IDENTIFIERS += ("chassis_serial", "platform_guid", "tray_host_id", "fabric_cluster_uuid")


async def save(driver, path):
    calls = await recording.record(driver)
    path.write_text(recording.as_text({driver: calls}, "0"))
    return calls


async def observe(driver):
    """Each GPU's statuses and last values, and the alerts of the default rules."""
    async with gpustream.connect(driver) as gpus:
        (engine,) = gpus.engines
        async with gpus.watch(ALL_FIELDS, interval=0.2) as watch:
            await (survey := Survey(engine)).watch_everything()
            records = Health(HealthOptions()).process(watch.since())
        statuses = [engine.status_log.statuses[gpu["id"]] for gpu in engine.gpus]
        values = [
            {
                key: "known" if key[1] in _IDENTIFIERS else readings[-1]
                for key, readings in survey.readings[gpu["id"]].items()
            }
            for gpu in engine.gpus
        ]
    alerts = {(one.tags["index"], one.tags["rule"]) for one in records if one.kind == "alert"}
    return statuses, values, alerts


async def round_trip(driver, tmp_path, monkeypatch):
    live = await observe(driver)
    calls = await save(driver, path := tmp_path / "node.json")
    assert calls.problems == []
    for name in ("LD_LIBRARY_PATH", "NVML_STANDIN", "AMDSMI_STANDIN"):
        monkeypatch.delenv(name, raising=False)
    RecordedNode(path, tmp_path / "replay").use(monkeypatch)
    for was, now in zip(live, await observe(driver), strict=True):
        assert now == was
    text = path.read_text()
    private = (socket.gethostname(), f"/{getpass.getuser()}", str(tmp_path), "site-packages")
    assert [word for word in private if len(word) > 4 and word in text] == []
    return *live, text


async def test_an_nvidia_node_replays_with_its_values_refusals_and_alerts(
    nvml, tmp_path, monkeypatch
):
    nvml.gpus[0].field(145).value = 1
    nvml.gpus[0].refuse("power_limit", code=NO_PERMISSION).refuse("fan", code=UNKNOWN)
    nvml.gpus[0].run(0, 31337, 1 << 30)
    nvml.gpus[1].geforce()
    nvml.gpus[2].with_mig().add_instance(0, 3, "1g.10gb", 10)
    statuses, values, alerts, text = await round_trip("nvml", tmp_path, monkeypatch)
    assert ("0", "row_remap_failed") in alerts
    assert {"ok", "denied", "failed", "unsupported"} == {*statuses[0].values()}
    assert values[2]["MIG 3.0", "memory_total_bytes"] == 10 << 30
    assert (None, "sm_active_percent") in values[0]
    private = uuid(0)[4:23], "16501240", "1820425190259", '"pid": 31337'
    assert [word for word in private if word in text] == []
    assert '"pid": ' in text


async def test_an_amd_node_replays_with_its_partitions_and_files(amd, tmp_path, monkeypatch):
    amd.partitioned_mi300("DPX", 2)
    (radeon := amd.add().radeon()).run((31337, 1 << 30, 5, 0))
    radeon.cap.code = 10
    statuses, values, _, text = await round_trip("amdsmi", tmp_path, monkeypatch)
    assert statuses[1]["power_limit_watts"] == "denied"
    assert values[0][None, "memory_total_bytes"] == 206_141_652_992
    assert ("partition 1", "gpu_util_percent") in values[0]
    private = ("a1ff74a1", "00ff744c", '"6923', "A1CC", "A1B5", '"pid": 31337', "\\u0442\\u0440")
    assert [word for word in private if word in text] == []


async def test_a_board_replays_with_its_slot_and_its_switches(nvidia_node, tmp_path, monkeypatch):
    node = nvidia_node("a100", 2)
    node.gpus[1].links_down(2)
    node.sysfs.add("0000:ee:00.0", 0x15B3, 0x1021, 0x020700, "mlx5_core")
    _, values, _, text = await round_trip("nvml", tmp_path, monkeypatch)
    assert values[1][None, "interconnect_links_down"] == 2
    assert values[1][None, "pcie_slot_width"] == 16
    assert "nvidia-nvswitch" in text
    assert "mlx5" not in text


async def test_a_rack_is_not_identified(nvml, tmp_path, monkeypatch):
    async def identifiers():
        async with gpustream.connect("nvml") as gpus, gpus.watch(_IDENTIFIERS) as watch:
            return {name: value for name, value in watch.latest()[0].values.items() if name != "up"}

    real = await identifiers()
    await save("nvml", path := tmp_path / "first.json")
    # The C stand-in has no cluster UUID, so a recording is given one and is recorded in turn.
    cluster = bytes(range(101, 117))
    text = path.read_text().replace('"clusterUuid": []', f'"clusterUuid": {list(cluster)}')
    path.write_text(text)
    RecordedNode(path, tmp_path / "replay").use(monkeypatch)
    replayed = await identifiers()
    assert replayed["fabric_cluster_uuid"].replace("-", "") == cluster.hex()
    for name in ("chassis_serial", "platform_guid", "board_serial", "device_uuid"):
        assert replayed[name] != real[name]
    await save("nvml", second := tmp_path / "second.json")
    assert "clusterUuid" in second.read_text()
    assert "101, 102" not in second.read_text()


async def test_a_call_that_hangs_or_crashes_is_recorded_and_costs_no_other_gpu(
    nvml, tmp_path, monkeypatch
):
    nvml.gpus[0].crash.value, nvml.gpus[1].delay_ms.value = 1, 600_000
    calls = await save("nvml", path := tmp_path / "node.json")
    assert calls.problems == [
        "nvmlDeviceGetHandleByIndex_v2 crashed its process",
        "nvmlDeviceGetPowerUsage did not return",
    ]
    monkeypatch.delenv("LD_LIBRARY_PATH")
    RecordedNode(path, tmp_path / "replay").use(monkeypatch)
    async with gpustream.connect("nvml") as gpus, gpus.watch(interval=0.2) as watch:
        await until(lambda: [one.values["up"] for one in watch.latest()] == [0, 0, 1])


def _answer(function, buffer):
    return json.dumps(CallDescriber().answered(function, [buffer], {0: buffer}))


def test_identifiers_in_structs_are_replaced_whatever_their_type():
    fabric = pynvml.c_nvmlGpuFabricInfo_v2_t()
    fabric.cliqueId, fabric.state, fabric.healthMask = 32766, 3, 170
    ctypes.memset(ctypes.addressof(fabric) + type(fabric).clusterUuid.offset, 0x5A, 16)
    answer = _answer("nvmlDeviceGetGpuFabricInfoV", fabric)
    assert [word for word in ("90", "ZZ", "32766") if word in answer] == []
    assert '"state": 3, "healthMask": 170' in answer
    platform = pynvml.c_nvmlPlatformInfo_v1_t()
    ctypes.memset(ctypes.addressof(platform) + type(platform).ibGuid.offset, 0x5A, 32)
    assert "90" not in _answer("nvmlDeviceGetPlatformInfo", platform)
    assert "987654321" not in _answer("amdsmi_get_gpu_unique_id", ctypes.c_uint64(987654321))


def test_who_built_the_kernel_is_cut_from_the_drivers_version():
    version = "Linuxversion6.8.0-45-generic(alice@builder7)(gcc(Ubuntu13.2))#45-Ubuntu"
    assert Anonymiser().text("", "driver_version", version) == "Linuxversion6.8.0-45-generic"


@given(st.lists(st.text("ghijk/.-", min_size=1) | st.uuids().filter(lambda u: u.int).map(str)))
def test_text_from_an_unknown_call_is_replaced_and_equal_texts_stay_equal(texts):
    anonymiser = Anonymiser()
    replaced = [anonymiser.text("nvmlDeviceGetHostname_v1", "value", text) for text in texts]
    assert all(set(text) <= set("0123456789-") for text in replaced)
    assert len({*replaced}) == len({*texts}) == len({*zip(texts, replaced, strict=True)})


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"format": "gpustream doctor recording", "v": 1, "dri', "not JSON"),
        ('{"status": "agrees"}', "not written by"),
        ('{"format": "gpustream doctor recording", "v": 2}', "has version 2"),
    ],
)
def test_a_file_that_is_no_recording_is_refused(tmp_path, text, complaint):
    (path := tmp_path / "node.json").write_text(text)
    with pytest.raises(ValueError, match=complaint):
        read_recording(path)
