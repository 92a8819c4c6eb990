"""NVIDIA's limits, modes and rarer counters, through the real pynvml."""

import pytest

import gpustream
from gpustream.drivers.nvml import details
from gpustream.fields.catalog import SETS
from tests.drivers.expected_details import NEED_A_NEWER_DRIVER
from tests.support.waiting import until
from tests.support.watching import survey

LIMITS = ["shutdown_temperature_celsius", "max_operating_temperature_celsius"]


@pytest.mark.parametrize(
    ("driver", "first_id"),
    [("575.57.08", 251), ("580.65.06", 251), ("580.82.07", 269), ("590.44", 269)],
)
async def test_slowdown_times_follow_the_drivers_numbering(driver, first_id, nvml):
    nvml.node.driver_version.text = driver.encode()
    nvml.gpus[0].apply({f"field {n}": (0, n * 10**9) for n in range(251, 275)})
    causes = ("sw_thermal", "hw_thermal", "hw_power_brake")
    found = await survey("nvml", sorted(NEED_A_NEWER_DRIVER), polls=1, gpus=0)
    times = [found["gpu", "0"][1][f"{cause}_throttle_seconds"] for cause in causes]
    assert times == [first_id, first_id + 1, first_id + 2]


async def test_a_threshold_goes_before_a_limit_worked_out_from_margins(nvml):
    nvml.gpus[0].apply({"nvmlDeviceGetTemperatureThreshold 0": (0, 92)})
    found = await survey("nvml", LIMITS, polls=1, gpus=0)
    assert [found["gpu", "0"][1][name] for name in LIMITS] == [92, 87]


def test_a_limit_does_not_sink_when_another_sensor_is_nearer_its_own(monkeypatch):
    """The figures are those of an idle and a busy H100 in utkuozdemir/nvidia_gpu_exporter."""
    readings = {}

    class Nvml:
        nvmlDeviceGetTemperature = staticmethod(lambda handle, sensor: readings["celsius"])  # noqa: N815
        nvmlDeviceGetMarginTemperature = staticmethod(lambda handle: readings["margin"])  # noqa: N815

    device = details.Device(Nvml)
    device.field_values = lambda keys: dict.fromkeys(keys, -8)
    _, (call, pick, _) = details.TABLE["shutdown_temperature_celsius"]
    limits = []
    for minute, (celsius, margin) in enumerate([(59, 26), (41, 46), (53, 24)]):
        readings.update(celsius=celsius, margin=margin)
        monkeypatch.setattr("gpustream.drivers.device_cache.monotonic", lambda now=61 * minute: now)
        limits.append(pick(call(device)))
    assert limits == [93, 95, 95]


async def test_what_a_platform_does_not_know_is_absent(nvml):
    gpu = nvml.gpus[0]
    gpu.platform_chassisserialnumber.text = b"\xff" * 16
    gpu.platform_ibguid.value, gpu.platform_slotnumber.value = 0, 0xFF
    fields = ["chassis_serial", "platform_guid", "chassis_slot", "module_id"]
    found = await survey("nvml", fields, polls=1, gpus=0)
    assert found["gpu", "0"][1] == {"up": 1, "module_id": 4}


async def test_a_mig_instance_has_its_own_bar1(nvml):
    instance = nvml.gpus[0].with_mig().add_instance(0, 2, "3g.40gb", 40)
    instance.bar1_total.value = 64 << 30
    found = await survey("nvml", ["bar1_total_bytes", "mig_max_instances"], polls=1, gpus=0)
    [of_instance] = [values for (entity, _), (_, values) in found.items() if entity == "mig"]
    assert of_instance == {"up": 1, "bar1_total_bytes": 64 << 30}
    assert found["gpu", "0"][1]["mig_max_instances"] == 7


async def test_settings_and_rare_counters_are_not_asked_for_at_each_poll(nvml):
    gpu = nvml.gpus[0]
    fields = [name for name in SETS["all"] if name in details.TABLE]
    async with gpustream.connect("nvml") as gpus, gpus.watch(fields, gpus=0, interval=0.01):
        await until(lambda: gpu.video_clock.calls > 30)
    rare = gpu.minor_number, gpu.max_clock_1, gpu.ecc_at_1_0_7, gpu.field(11), gpu.field(235)
    assert all(1 <= slot.calls <= 3 for slot in rare)
