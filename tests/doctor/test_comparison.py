"""gpustream's readings against the vendors' tools, both over the stand-in libraries."""

import itertools
from contextlib import asynccontextmanager

import anyio
from hypothesis import given
from hypothesis import strategies as st

from gpustream.doctor.amd_smi import AmdSmi
from gpustream.doctor.comparison import Comparer
from gpustream.doctor.nvidia_smi import NvidiaSmi
from gpustream.doctor.survey import Survey
from gpustream.doctor.tolerance import fits
from gpustream.doctor.tool import Bits
from gpustream.watch.pool import open_pool
from tests.support.waiting import PATIENCE, until


@asynccontextmanager
async def surveying(driver):
    async with open_pool("n1") as pool:
        (engine,) = await pool.open(driver)
        await (survey := Survey(engine)).watch_everything()
        yield survey


async def compare(survey, seconds=PATIENCE):
    tool = NvidiaSmi if survey.engine.driver == "nvml" else AmdSmi
    return await Comparer(survey, tool(seconds, survey.gpus_to_ask_about())).compare()


def wrong(report):
    return {(one.gpu, one.field) for one in report.disagreements()}


def compared(report):
    return {one.field for one in report.comparisons}


async def test_gpus_are_matched_by_identity_and_a_changing_load_agrees(nvml, nvidia_smi):
    for number, gpu in enumerate(nvml.gpus):
        gpu.temperature.value = 40 + 15 * number
    # The tool's first answer falls into a dip that no poll saw.
    nvidia_smi.set(lists=[2, 0, 1], says_once={"clocks.current.sm": "210 MHz"}, lacks=["fan.speed"])

    async def change_the_load():
        for busy in itertools.cycle((100, 0, 63, 5, 97)):
            for gpu in nvml.gpus:
                gpu.gpu_util.value, gpu.power.value = busy, 70_000 + 6000 * busy
            await anyio.sleep(0.07)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(change_the_load)
        async with surveying("nvml") as survey:
            report = await compare(survey)
        tasks.cancel_scope.cancel()
    assert (wrong(report), report.problems) == (set(), [])
    assert compared(report) >= {"power_watts", "sm_clock_mhz", "link_active", "pcie_replays"}
    assert "fan_speed_percent" not in compared(report)


async def test_a_value_or_a_gpu_that_only_one_side_has_disagrees(nvml, nvidia_smi):
    nvml.gpus[0].refuse("power_limit")
    says = {"enforced.power.limit": "700.00 W", "memory.used": "[Unknown Error]"}
    nvidia_smi.set(lists=[0, 1], says=says)
    async with surveying("nvml") as survey:
        report = await compare(survey)
        assert wrong(report) == {("0", "power_limit_watts"), ("2", "up")}
        assert "memory_used_bytes" in report.not_compared
        nvidia_smi.set()
        survey.engine.gpus = survey.engine.gpus[:2]
        assert wrong(await compare(survey)) == {("0000:1c:00.0", "up")}


async def test_a_tool_that_fails_or_hangs_is_named_and_agrees_on_nothing(nvml, nvidia_smi):
    async with surveying("nvml") as survey:
        nvidia_smi.set(hangs_on="--help-query-gpu")
        report = await compare(survey, seconds=0.3)
        assert report.comparisons == []
        assert report.problems == [
            "`nvidia-smi --help-query-gpu` had not finished when the 0.3 s were over"
        ]
        nvidia_smi.set(fails_on="-x")
        report = await compare(survey)
    assert report.problems == [
        "`nvidia-smi -q -x` exited with status 18: "
        "Failed to initialize NVML: Driver/library version mismatch"
    ]
    assert "power_watts" in compared(report)
    assert "pcie_replays" in report.not_compared


async def test_one_answer_is_too_few_to_say_that_a_moving_value_disagrees(nvml, nvidia_smi):
    class AnswersOnce(NvidiaSmi):
        async def run(self, *arguments):
            text = await super().run(*arguments)
            if arguments[0].startswith("--query-gpu"):
                self.seconds_left = 0
            return text

    nvidia_smi.set(says={"power.draw": "1.00 W", "name": "Another model"})
    async with surveying("nvml") as survey:
        report = await Comparer(survey, AnswersOnce(PATIENCE, None)).compare()
    assert {field for _, field in wrong(report)} == {"device_name"}
    assert "power_watts" in report.not_compared
    assert "power_watts differed, but the tool could not be asked again" in report.problems


async def test_a_counter_that_is_read_rarely_is_given_time_to_catch_up(nvidia_node, nvidia_smi):
    (gpu,) = nvidia_node("h100", 1).gpus
    async with surveying("nvml") as survey:
        gpu.link_errors("crc", 500)
        report = await compare(survey)
    assert (wrong(report), report.problems) == (set(), [])
    assert compared(report) >= {"nvlink_crc_flit_errors", "interconnect_links_up"}


async def test_the_tool_is_kept_away_from_a_hung_gpu(nvml, nvidia_smi):
    async with surveying("nvml") as survey:
        nvml.gpus[0].blocked.value = 1
        await until(lambda: len(survey.gpus_up()) == 2)
        report = await compare(survey)
        assert "has not returned" in survey.problem_of(survey.engine.gpus[0])
    assert (wrong(report), report.problems) == (set(), [])
    assert {one.gpu for one in report.comparisons} == {"1", "2"}


async def test_amd_smi_is_compared_by_address_and_never_clears_the_xgmi_status(amd, amd_smi):
    amd.add().mi300()
    amd.add().radeon()
    amd_smi.set(lists=[1, 0], lacks=["--energy"], says={"gfx_activity": 3})
    async with surveying("amdsmi") as survey:
        report = await compare(survey)
    assert report.problems == []
    assert wrong(report) == {("0", "gpu_util_percent"), ("1", "gpu_util_percent")}
    assert compared(report) >= {"power_watts", "temperature_celsius", "device_uuid"}
    metric_runs = [run for run in amd_smi.runs() if run.startswith("metric")]
    assert all("--help" in run or ("--usage" in run and "xgmi" not in run) for run in metric_runs)


async def test_partitions_are_not_taken_for_gpus(amd, amd_smi):
    amd.partitioned_mi300("QPX", 4)
    async with surveying("amdsmi") as survey:
        report = await compare(survey)
    assert (wrong(report), report.problems) == (set(), [])
    assert "power_watts" in compared(report)


_MOVING = st.sampled_from(["power_watts", "sm_clock_mhz", "gpu_util_percent", "memory_used_bytes"])


@given(_MOVING, st.lists(st.integers(0, 10**11), min_size=1), st.data())
def test_a_value_between_two_readings_fits(field, readings, data):
    assert fits(field, data.draw(st.integers(min(readings), max(readings))), readings)


@given(st.lists(st.floats(60, 700), min_size=1), st.floats(60, 700), st.sampled_from([1e3, 1e-3]))
def test_a_wrong_unit_never_fits_however_the_load_changes(readings, value, factor):
    assert not fits("power_watts", value, [reading * factor for reading in readings])


def test_counts_states_and_masks_have_no_tolerance():
    assert not fits("ecc_uncorrectable_errors", 1, [0, 0])
    assert fits("ecc_correctable_errors", 15, [10, 20])
    assert not fits("pcie_link_width", 16, [8])
    assert not fits("recovery_action", 1, [0, 2])
    assert fits("clock_event_reasons", 0x24, [0x4, 0x20])
    assert not fits("clock_event_reasons", 0x44, [0x4, 0x0])
    assert not fits("clock_event_reasons", 0x0, [0x4, 0x24])
    assert fits("fabric_health_mask", Bits(0x2, 0x3), [0x1AA])
    assert not fits("fabric_health_mask", Bits(0x1, 0x3), [0x1AA])
    assert not fits("power_watts", 5, [])
