"""`replay` on nvidia-smi's logs and gpustream's own CSV."""

import gzip
import re
from itertools import cycle
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustream.errors import GpustreamError
from gpustream.formats import csv
from gpustream.records import Record
from tests.support.agent import gpustream, json_lines, write_pipeline
from tests.support.captures import capture
from tests.support.jobs import ended, run, started, stopped
from tests.support.records import alert, at, sample, tags
from tests.support.tables import records

HEADER = (
    "timestamp, index, name, utilization.gpu [%], memory.used [MiB], "
    "clocks_throttle_reasons.active, pstate, power.draw [W]\n"
)
ROWS = [
    "2025/12/25 04:00:00.000, 0, NVIDIA A100, 93 %, 10240 MiB, 0x0000000000000004, P0, 312.45 W\n",
    "2025/12/25 04:00:00.004, 1, NVIDIA A100, [N/A], 2 MiB, [Not Supported], P8, [Unknown Error]\n",
    "2025/12/25 04:00:01.000, 0, NVIDIA A100, [GPU is lost], [GPU is lost], N/A, N/A, N/A\n",
]
CLEAN = HEADER + "".join(ROWS)
BUSY = {"gpu_util_percent": 93.0, "memory_used_bytes": 10 << 30, "clock_event_reasons": 4}
EXPECTED = [
    (at(0), "0", {"up": 1, **BUSY, "performance_state": 0, "power_watts": 312.45}),
    (at(0.004), "1", {"up": 1, "memory_used_bytes": 2 << 20, "performance_state": 8}),
    (at(1), "0", {"up": 0}),
]
DMON = """# gpu  pwr gtemp  sm  jpg  fb
# Idx    W     C   %    %  MB
    0  438    55   -    0   3
    1   70    30  12    0   -
"""


def read(data, **hints):
    return [(r.time_us, r.tags["index"], r.values) for r in records(data, **hints)]


EUROPEAN = re.sub(r"(\d)\.(\d)", r"\1,\2", CLEAN.replace(", ", ";"))


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        re.sub(r"(?<=\d) (%|MiB|W)", "", CLEAN),
        HEADER + ROWS[0] + HEADER + "".join(ROWS[1:]),
        CLEAN.replace("throttle", "event")
        .replace("timestamp", "Timestamp")
        .replace("power.draw", "POWER.DRAW"),
        "2025-03-28 run,,\nGPUs,8\nRun A, power.draw\nGPU log of Friday,,\n,,\n\n"
        + CLEAN.replace("\n", "\r\n,,,,\r\n"),
        CLEAN.encode("utf-16"),
        gzip.compress(CLEAN.encode("utf-8-sig")),
        "sep=;\n" + EUROPEAN.replace("10240", "10.240").replace("2025/12/25", "25.12.2025"),
        EUROPEAN.replace(";", "\t"),
        CLEAN.replace("10240 MiB", '"10,240 MiB"').replace("312.45 W", '"312,45 W"'),
        CLEAN.rstrip(),
    ],
    ids=[
        "clean",
        "nounits",
        "headers",
        "names",
        "title",
        "utf16",
        "gzip",
        "semicolons",
        "tabs",
        "quoted",
        "no-end",
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(data, caplog):
    assert read(data) == EXPECTED
    assert caplog.text == ""


@given(st.integers(len(HEADER) + len(ROWS[0]), len(HEADER) + 2 * len(ROWS[0])), st.booleans())
def test_a_line_that_is_cut_off_gives_no_wrong_value(cut, has_units):
    whole = HEADER + ROWS[0] + (ROWS[0] if has_units else ROWS[0].replace(" W", ""))
    for _, _, values in read(whole[:cut]):
        assert values.items() <= EXPECTED[0][2].items()


@given(st.lists(st.text('0123456789.,-e% []x/:"W', max_size=8), min_size=8, max_size=8))
def test_any_row_is_read_or_skipped(cells):
    row = ", ".join(["2025/12/25 04:00:02", "0", *cells[2:]])
    assert read(f"{CLEAN}{row}\n{', '.join(cells)}\n")[:3] == EXPECTED


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ("".join(ROWS), "has no header; give its `columns`"),
        ("power.draw [W]\n5 W\n", "no timestamp column; give the `interval`"),
        (CLEAN.replace("2025/12/25 04:", "").replace(".000", ".0"), "has lost its date"),
        (CLEAN.replace("2025/12/25", "1/2/2025"), "does not tell the day from the month"),
        ("timestamp, memory.used\n2025/12/25 04:00:00, 3 GiB\n", "expected a number in MiB"),
        ("Dear diary,\nnothing happened.\n", "is not gpustream's JSON lines or CSV"),
    ],
)
def test_what_cannot_be_read_names_its_cause(data, said):
    with pytest.raises(GpustreamError, match=re.escape(said)):
        read(data)


def test_columns_stand_in_for_a_header_and_unknown_ones_are_named_once(caplog):
    assert read("".join(ROWS), columns=tuple(HEADER.strip().split(", "))) == EXPECTED
    read(CLEAN.replace("pstate", "mood") * 2)
    assert caplog.text.count("not read: mood") == 1


def test_gpus_that_no_column_names_are_told_apart_by_their_times():
    rows = (
        f"2025/12/25 04:0{t // 60}:{t % 60:02}.00{gpu}, {gpu}\n"
        for t in range(99)
        for gpu in range(4)
    )
    found = read("timestamp, temperature.gpu\n" + "".join(rows))
    assert len(found) == 4 * 99
    assert all(int(index) == values["temperature_celsius"] for _, index, values in found)


@pytest.mark.parametrize("damage", ["2025/12/25 04:00:03.000, 1, 2\n", "oops\n"])
def test_a_bad_row_swaps_no_gpus(damage):
    rows = [f"2025/12/25 04:00:{t:02}.00{gpu}, {gpu}\n" for t in range(20) for gpu in range(2)]
    rows[6] = damage
    found = read("timestamp, temperature.gpu\n" + "".join(rows))
    assert len(found) == 39
    assert all(int(index) == values["temperature_celsius"] for _, index, values in found)


def test_a_shell_loop_has_a_header_for_each_poll():
    poll = "name, utilization.gpu [%]\n" + "".join(f"A100, {use} %\n" for use in (95, 90, 0))
    found = {
        (one.tags["index"], one.values["gpu_util_percent"])
        for one in records(
            poll * 9 + "Unable to determine the device handle\n" + poll * 60, interval=1
        )
    }
    assert found == {("0", 95), ("1", 90), ("2", 0)}


@pytest.mark.parametrize(
    ("cells", "up"),
    [("[Unknown Error], [Unknown Error]", 0), ("ERR!, N/A", 1), ("ERR!, 5", 1), ("N/A, N/A", 1)],
)
def test_a_row_of_nothing_but_errors_is_down(cells, up):
    [row] = records(f"index, fan.speed, memory.used\n0, {cells}\n", interval=1)
    assert row.values["up"] == up


def test_runs_that_were_appended_are_of_one_gpu():
    run = "utilization.gpu [%], power.draw [W]\n" + "5 %, 70.00 W\n" * 30
    assert {one.tags["index"] for one in records(run * 5, interval=1)} == {"0"}


def test_a_row_that_cannot_name_its_gpu_is_no_others():
    rows = [
        "5.00, GPU-a",
        "6.00, GPU-b",
        "5.00, GPU-a",
        "[GPU is lost], [GPU is lost]",
        "5.00, GPU-",
    ]
    found = records("power.draw, uuid\n" + "\n".join(rows), interval=1)
    assert [(r.tags["id"], r.values["up"]) for r in found[2:]] == [("GPU-a", 1), ("GPU-b", 0)]


def test_the_hour_that_comes_twice():
    times = ["02:59:59", "02:00:00", "03:00:00"]
    log = "timestamp, power.draw\n" + "".join(f"2025/10/26 {time}.000, 5.00\n" for time in times)
    first, second, third = (time_us for time_us, _, _ in read(log, zone=ZoneInfo("Europe/Oslo")))
    assert (first, second - first, third - second) == (1761440399 * 10**6, 10**6, 3600 * 10**6)


def test_dmon_with_and_without_times():
    first = {"up": 1, "power_watts": 438, "temperature_celsius": 55, "memory_used_bytes": 3 << 20}
    second = {"up": 1, "power_watts": 70, "temperature_celsius": 30, "gpu_util_percent": 12}
    assert read(DMON * 2, interval=5, start_us=at(0)) == [
        (at(t), index, values) for t in (0, 5) for index, values in (("0", first), ("1", second))
    ]
    timed = DMON.replace("# gpu", "#Date Time gpu").replace("\n    ", "\n 20251225 04:00:07 ")
    assert read(timed) == [(at(7), "0", first), (at(7), "1", second)]


@given(
    st.floats(allow_nan=False, allow_infinity=False),
    st.integers(0, 2**64 - 1),
    st.sampled_from(["=1+1", 'a, "b"', "007"]),
)
def test_its_own_csv_comes_back(watts, count, text):
    values = {"up": 1, "power_watts": watts, "pcie_replays": count, "driver_version": text}
    written = [Record("sample", at(0), tags(model=text), values), alert(1, message=text)]
    assert records(csv.HEADER + csv.encode_lines(written)) == written


def replayed(folder, path, **options):
    sources = [{"type": "replay", "path": path, **options}]
    parts = {"sources": sources, "transforms": [{"type": "health"}], "sinks": [{"type": "stdout"}]}
    done = gpustream("run", write_pipeline(folder, **parts))
    assert (done.returncode, "skipped" in done.stderr) == (0, False)
    return json_lines(done.stdout)


@pytest.mark.parametrize(("heats", "alerts"), [(True, ["power_frozen"]), (False, [])])
def test_power_that_stands_still_while_the_gpu_heats_is_frozen(heats, alerts, tmp_path):
    rows = (f"46.19, {30 + t // 10 if heats else 60 - t // 10}\n" for t in range(200))
    (tmp_path / "log").write_text("".join(rows))
    found = replayed(tmp_path, "log", columns="power.draw,temperature.gpu", interval="1s")
    assert [r["tags"]["rule"] for r in found if r["kind"] == "alert"] == alerts


@pytest.mark.captures
@pytest.mark.parametrize(
    ("name", "count", "first"),
    [
        ("smi_a100_aliased_square_wave.csv", 965, {"sm_clock_mhz": 1410, "power_watts": 56.12}),
        ("smi_stuck_power_unknown_error.csv", 12_792 + 1, {"power_watts": 46.19}),
        ("smi_headerless_5s.csv", None, {"memory_free_bytes": 20146 << 20, "power_watts": 11.64}),
        ("smi_h100_mig_all_fields.csv", 1, {"memory_used_bytes": 11125 << 20, "mig_enabled": 1}),
        ("dmon_h100_mig.log", 5, {"power_watts": 438, "memory_clock_mhz": 2619}),
        ("dmon_h200.log", 5, {"gpu_util_percent": 100, "memory_util_percent": 8}),
    ],
)
def test_real_logs(name, count, first, tmp_path):
    columns = ["timestamp", "utilization.gpu,utilization.memory", "memory.used,memory.free"]
    columns += ["temperature.gpu", "power.draw"]
    found = replayed(tmp_path, capture(name), columns=columns if "headerless" in name else None)
    assert count in (None, len(found))
    assert found[0]["values"].items() >= first.items()
    rules = [record["tags"]["rule"] for record in found if record["kind"] == "alert"]
    assert rules == ["power_frozen"] * ("stuck" in name)
    # The logs are short, so each is repeated for an hour, as a job at one row a second.
    rows = cycle(record["values"] for record in found if record["kind"] == "sample")
    hour = (sample(second, **next(rows)) for second in range(1, 3600))
    output = run([started(0, "7"), *hour, stopped(3590, "7")])
    assert "7" in ended(output)
    assert "job_stalled" not in {record.tags.get("rule") for record in output}
