"""`replay` and `profile` on the logs of dcgmi and amd-smi, and on tables that are not of GPUs.

The tables are laid out as the tools' own sources lay them out: dcgmi/DeviceMonitor.cpp of
NVIDIA/DCGM, and amdsmi_cli of ROCm/amdsmi. Their numbers are made up.
"""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustream.errors import GpustreamError
from tests.support.agent import gpustream, json_lines
from tests.support.tables import records

MIB, GIB = 2**20, 2**30
START = 1_780_000_000


def readings(text, **hints):
    """Each sample's GPU, its time in seconds, and its values but for `up`."""
    return [
        (one.tags["id"], one.time_us / 1e6, {k: v for k, v in one.values.items() if k != "up"})
        for one in records(text, **hints)
    ]


def profiled(folder, text, *flags):
    """Each GPU's period and peak use."""
    (folder / "log").write_text(text)
    done = gpustream("profile", folder / "log", "--json", *flags)
    assert done.returncode == 0, done.stderr
    assert "skipped" not in done.stderr
    found = {}
    for record in json_lines(done.stdout):
        values = record["values"]
        peak = values.get("gpu_util_percent_max", values.get("graphics_active_percent_max"))
        period = values.get("cycle_period_seconds")
        found[record["tags"]["id"]] = period and round(period), peak
    return found


def is_busy(poll):
    return poll % 8 < 4


PMON = """# gpu         pid   type     sm    mem    enc    dec    jpg    ofa    command
# Idx           #    C/G      %      %      %      %      %      %    name
    0       4101     C     60     30      -      -      -      -    worker
    0       4102     C     20     10      -      -      -      -    worker
"""


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (PMON, "`nvidia-smi pmon`, with a row for each process"),
        ("#Date Time gpu pid type fb command\n20251225 04:00:07 0 41 C 9 a b\n", "pmon"),
        ("# gpu pid type fb ccpm command\n0 - - - - -\n", "pmon"),
        ("# GPU vGPU sm mem enc dec\n# Idx Id % % % %\n0 11924 6 3 0 0\n", "`nvidia-smi vgpu`"),
        ("timestamp, pid, used_gpu_memory [MiB]\n2025/12/25 04:00:00, 7, 9 MiB\n", "each process"),
        ("gpu_uuid, pid, gpu_utilization [%]\nGPU-a, 7, 9 %\n", "each process"),
        ("gpu,name,pid,gtt_mem,mem_usage,gfx,enc\n0,a,7,0,50,3,0\n", "each process"),
        ("time,gpu,util,mem\n1780000000,0,5,50\n", "no field for any of its readings: time, gpu"),
        ("#Entity  SWTMP\nID\nSwitch 0  41\n", "no field for any of its readings: #Entity, SWTMP"),
        ("GPU 0  0.980\nGPU 1  0.200\n", "`dcgmi dmon` without its header"),
        ("a,b\n1,2\n3,4\n", "no header that gpustream knows; give its `columns`"),
        ("Thu Dec 25\n+---+\n| NVIDIA-SMI 550.54  Driver |\n", "nvidia-smi's summary"),
        ("====NVSMI LOG====\nAttached GPUs : 1\n", "`nvidia-smi -q`"),
        ("GPU: 0\n    USAGE:\n        GFX_ACTIVITY: 0 %\n", "amd-smi metric -w 1 --csv"),
        ("device,GPU use (%)\ncard0,5\n", "the output of rocm-smi"),
        ("GPU  POWER  GPU_T\n  0  137 W  41 °C\n", "give the `interval`"),
    ],
)
def test_what_is_not_a_log_of_gpus_is_refused_by_name(text, said):
    with pytest.raises(GpustreamError, match=re.escape(said)):
        records(text)


def test_pmons_rows_in_a_log_of_dmon_are_left_out(caplog):
    dmon = "# gpu sm\n# Idx %\n    0 95\n"
    assert readings(dmon + PMON + dmon) == [("0", t, {"gpu_util_percent": 95}) for t in (0, 1)]
    assert "a part is left out, because it is a log of `nvidia-smi pmon`" in caplog.text


def test_dmon_with_profiling_columns_or_with_no_header():
    text = "# gpu sm gract smutil pcitx\n# Idx % GPM:% GPM:% GPM:MiB/s\n    0 - 98 71 3\n"
    values = {"graphics_active_percent": 98, "sm_active_percent": 71}
    expected = [("0", 0, values | {"pcie_tx_bytes_per_second": 3 * MIB})]
    assert readings(text) == expected
    columns = ("gpu", "sm", "gract", "smutil", "pcitx")
    assert readings(text.splitlines(keepends=True)[2], columns=columns) == expected


@pytest.mark.parametrize(
    "header",
    [
        "timestamp,gpu_utilization,memory_used\n",
        "Zeit,Last,Speicher\n",
        "time,gpu,mem\n",
        "# time, gpu, mem\n",
        "timestamp, utilization.memory [%], memory.free [MiB]\n",
        "",
    ],
)
def test_columns_take_the_place_of_any_header(header, caplog):
    text = f"{header}{START}.5,90, 4096\n{header}{START + 1}500,10, 4096\n"
    assert readings(text, columns=("timestamp", "utilization.gpu", "memory.used")) == [
        ("0", START + second, {"gpu_util_percent": use, "memory_used_bytes": 4 * GIB})
        for second, use in ((0.5, 90), (1.5, 10))
    ]
    assert "skipped" not in caplog.text
    assert ("is read as memory.used" in caplog.text) == ("memory.free" in header)


def test_rows_that_share_a_whole_second_are_spread_over_it(tmp_path):
    rows = (f"{START + n // 3},0,{96 if is_busy(n // 3) else 10}\n" for n in range(180))
    assert profiled(tmp_path, "timestamp,gpu,gfx_activity\n" + "".join(rows)) == {"0": (8, 96)}


def test_nvidia_smis_limits_and_modes():
    text = "index, compute_mode, power.max_limit [W]\n0, Exclusive_Process, 700.00 W\n"
    values = {"compute_mode": 2, "power_limit_highest_watts": 700}
    assert readings(text, interval=1) == [("0", 0, values)]


def test_a_profile_of_a_file_with_its_own_header(tmp_path):
    rows = (f"{START + n / 2:f},{90 if is_busy(n) else 10}, 4096, 15360\n" for n in range(48))
    text = "timestamp,gpu_utilization,memory_used,memory_total\n" + "".join(rows)
    columns = "timestamp,utilization.gpu,memory.used,memory.total"
    assert profiled(tmp_path, text, "--columns", columns) == {"0": (4, 90)}


@pytest.mark.parametrize(
    ("text", "hints"),
    [
        ("# gpu sm\n0 5\n", {"columns": ("index", "power.draw")}),
        ("# gpu sm\n0 5\n", {"gpu_count": 2}),
        (f"timestamp, power.draw\n{START}, 5.00\n", {"interval": 2}),
    ],
)
def test_an_option_that_a_log_has_no_use_for_is_named(text, hints, caplog):
    assert len(records(text, **hints)) == 1
    assert f"`{next(iter(hints))}` is not used" in caplog.text


def dcgmi(version, widths, rows):
    """A table whose `widths` are by short name, and whose `rows` are an entity and its cells."""

    def line(first, cells):
        pairs = zip(cells, widths.values(), strict=True)
        if version == 2:
            return f"{first:>8}" + "".join(f" {cell:>{width + 1}}" for cell, width in pairs) + "\n"
        cut = ((c if len(c) <= w + 6 else c[: w + 3] + "...", w) for c, w in pairs)
        entity = f"{first:<{10 if version == 3 else 16}}"
        return entity + "".join(f"{cell:<{width + 8}}" for cell, width in cut) + "\n"

    units = [{"POWER": " W", "TMPTR": " C", "PCITX": "MB/s"}.get(name, "") for name in widths]
    first, second = ("# Entity", "Id") if version == 2 else ("#Entity", "ID")
    return line(first, widths) + line(second, units) + "".join(line(*row) for row in rows)


WIDTHS = {"DVNAM": 20, "POWER": 10, "TMPTR": 5, "FBUSD": 5, "GRACT": 5, "PCITX": 20, "TOTEC": 20}
CELLS = ["NVIDIA H100 80GB HBM3", "612.437", "61", "4096", "0.980", "1500000", "2500"]
VALUES = {"device_name": "NVIDIA H100 80GB HBM3", "power_watts": 612.437, "temperature_celsius": 61}
VALUES |= {"memory_used_bytes": 4 * GIB, "graphics_active_percent": 98}
VALUES |= {"pcie_tx_bytes_per_second": 1.5e6, "energy_joules": 2.5}


@pytest.mark.parametrize("version", [2, 3, 4])
def test_dcgmi_dmon_in_each_versions_layout(version, caplog):
    others = [(entity, ["N/A"] * 7) for entity in ("Switch 0", "GPU 0 LINK 3", "CPU Core 1")]
    table = dcgmi(version, WIDTHS, [("GPU 1", CELLS), ("GPU-I 7", CELLS), *others])
    text = f"{table}\n{table}\n\ndmon was stopped due to receiving a signal\n"
    of_instance = {"memory_used_bytes": 4 * GIB, "graphics_active_percent": 98}
    assert readings(text, interval=5) == [
        (name, time, values)
        for time in (0, 5)
        for name, values in (("1", VALUES), ("GPU-I 7", of_instance))
    ]
    assert [one.tags["entity"] for one in records(table)] == ["gpu", "mig"]
    assert "skipped" not in caplog.text
    assert "other than GPUs and MIG instances are left out" in caplog.text


@given(st.lists(st.sampled_from([None, "", "N/A", "9" * 40]), min_size=7, max_size=7))
def test_a_cell_that_dcgmi_leaves_blank_or_cuts_short_shifts_no_other(gaps):
    cells = [cell if gap is None else gap for cell, gap in zip(CELLS, gaps, strict=True)]
    kept = {name: VALUES[name] for name, gap in zip(VALUES, gaps, strict=True) if gap is None}
    assert readings(dcgmi(4, WIDTHS, [("GPU 0", cells)])) == [("0", 0, kept)]


@pytest.mark.parametrize(
    "stamp", [f"{START}.000000", "[2026-05-28 20:26:40]", "2026-05-28T20:26:40Z,"]
)
@pytest.mark.parametrize("is_squeezed", [False, True])
def test_dcgmi_dmon_with_a_time_before_each_line(stamp, is_squeezed, caplog):
    lines = dcgmi(3, {"GPUTL": 5, "POWER": 10}, [("GPU 0", ["97", "70.500"])]).splitlines()
    text = "".join(f"{stamp} {' '.join(one.split()) if is_squeezed else one}\n" for one in lines)
    assert readings(text) == [("0", START, {"gpu_util_percent": 97, "power_watts": 70.5})]
    assert caplog.text == ""


def test_rows_before_the_first_header_are_not_lost_in_silence(caplog):
    text = "GPU 0     97\n" * 9 + dcgmi(3, {"GPUTL": 5}, [("GPU 0", ["5"])])
    assert readings(text) == [("0", 0, {"gpu_util_percent": 5})]
    assert "the 9 lines before its header are left out" in caplog.text


def test_a_profile_of_dcgmi_dmon(tmp_path):
    rows = [("GPU 1", ["N/A", "N/A"]), ("GPU 0", ["N/A", "N/A"])]
    for poll in range(48):
        busy = ["0.980", "0.900"] if is_busy(poll) else ["0.200", "0.100"]
        rows += [("GPU 1", ["0.200", "0.100"]), ("GPU 0", busy)]
    pages = (dcgmi(3, {"GRACT": 5, "SMACT": 5}, rows[n : n + 30]) for n in range(0, 98, 30))
    assert profiled(tmp_path, "".join(pages)) == {"0": (8, 98), "1": (None, 20)}


AMD = {"gpu_util_percent": 96, "memory_util_percent": 60, "power_watts": 700}
AMD |= {"temperature_celsius": 61, "memory_temperature_celsius": 48, "sm_clock_mhz": 2100}
AMD |= {"memory_used_bytes": GIB // 2, "memory_total_bytes": 48 * GIB}
AMD_TABLES = {
    "metric-6.0": "gpu,gfx_usage,mem_usage,mm_ip_usage,current_power,cur_clk,edge,hotspot,mem,"
    "total_vram,used_vram\n3,96,60,65535,700,2100,61,75,48,49152,512\n",
    "metric-7.0": "gpu,gfx_activity,umc_activity,vcn_activity,socket_power,gfx_0_clk,gfx_1_clk,"
    "edge,hotspot,mem,speed,max,rpm,usage,total_vram,used_vram\n"
    "3,96,60,\"[0, 'N/A']\",700,2100,2050,N/A,61,48,N/A,N/A,N/A,N/A,49152,512\n\n",
    "monitor-csv-6.2": "gpu,power_usage,hotspot_temperature,memory_temperature,gfx,gfx_clock,mem,"
    "mem_clock,vram_used,vram_total\n3,700,61,48,96,2100,60,65535,512,49152\n\n"
    "gpu,name,pid,gtt_mem,mem_usage,gfx,enc\n3,python,7,0,50,3,0\n",
    "monitor-csv-7.0": "gpu,xcp,power_usage,hotspot_temperature,memory_temperature,gfx_clk,gfx,mem,"
    "encoder,vram_used,vram_total\n3,0,700,61,48,2100,96,60,N/A,0.5,48.0\n"
    "3,1,700,61,48,2100,96,60,N/A,0.5,48.0\n\ngpu,process_info\n3,No running processes detected\n",
    "monitor-6.1": "GPU  POWER  GPU_TEMP  MEM_TEMP  GFX_UTIL  GFX_CLOCK  MEM_UTIL  MEM_CLOCK"
    "     THROTTLE  SINGLE_ECC  DOUBLE_ECC  VRAM_USED  VRAM_TOTAL     PCIE_BW\n"
    "  3  700 W     61 °C     48 °C      96 %   2100 MHz      60 %  65535 MHz"
    "  UNTHROTTLED         N/A     512 MB    49152 MB    N/A Mb/s\n",
    "monitor-6.4": "GPU  POWER   GPU_T   MEM_T   GFX_CLK   GFX%   MEM%   ENC%      VRAM_USAGE\n"
    "  3  700 W    61 C    48 C  2100 MHz   96 %   60 %    N/A    0.5/ 48.0 GB\n\nPROCESS INFO:\n"
    "GPU    NAME  PID  GTT_MEM  MEM_USAGE   GFX\n  3  python    7   0.0 B     2.0 GB  0 ns\n",
    "monitor-7.0": "GPU  XCP  POWER   GPU_T   MEM_T   GFX_CLK   GFX%   MEM%      VRAM_USAGE\n"
    "  3    0  700 W   61 °C   48 °C  2100 MHz96.00 %   60 %    0.5/ 48.0 GB\n"
    "  3    1  700 W   61 °C   48 °C  2100 MHz   96 %   60 %    0.5/ 48.0 GB\n",
}


@pytest.mark.parametrize("table", AMD_TABLES.values(), ids=list(AMD_TABLES))
def test_each_table_of_amd_smi_gives_the_same_readings(table, caplog):
    text = ("'CTRL' + 'C' to stop watching output:\n" + table) * 2
    assert readings(text, interval=2) == [("3", 0, AMD), ("3", 2, AMD)]
    assert {one.tags["vendor"] for one in records(text, interval=2)} == {"amd"}
    assert "skipped" not in caplog.text


def test_a_csv_of_amd_smi_that_a_data_frame_has_saved():
    text = "GPU\tGFX Activity\tMem Clock\n3.0\t96.0\t900.0\n"
    values = {"gpu_util_percent": 96, "memory_clock_mhz": 900}
    assert readings(text, interval=1) == [("3", 0, values)]


def test_a_radeon_that_monitor_cannot_read_still_has_its_memory():
    text = (
        "GPU  POWER   GFX%      VRAM_USAGE\n  0    N/A    N/A   60.5/ 96.0 GB\n  1  9 W  0 %  N/A\n"
    )
    assert readings(text, interval=1) == [
        ("0", 0, {"memory_used_bytes": 60.5 * GIB, "memory_total_bytes": 96 * GIB}),
        ("1", 0, {"power_watts": 9, "gpu_util_percent": 0}),
    ]


@given(st.text("0123456789./ %WCNAGB-[]°", max_size=40), st.sampled_from(["", "GPU 0 ", "3 "]))
def test_any_row_of_a_text_table_is_read_or_skipped(rest, start):
    for table in (AMD_TABLES["monitor-6.1"], dcgmi(4, WIDTHS, [("GPU 0", CELLS)])):
        first, *_ = records(f"{table}{start}{rest}\n", interval=1)
        assert [first] == records(table, interval=1)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (
            "timestamp,gpu,gfx_activity,umc_activity,vcn_activity,edge,hotspot,mem\n",
            "{time},{gpu},{use},{use},\"['N/A', 'N/A']\",N/A,61,48\n",
        ),
        # This GPU's memory always reads as idle.
        (" TIMESTAMP  GPU  POWER   GFX%   MEM%\n", "{time}  {gpu:3}  260 W   {use} %    0 %\n"),
    ],
    ids=["metric", "monitor"],
)
def test_a_profile_of_amd_smi(header, row, tmp_path):
    polls = (
        header
        + row.format(time=START + poll, gpu=0, use=96 if is_busy(poll) else 10)
        + row.format(time=START + poll, gpu=1, use=10)
        for poll in range(48)
    )
    assert profiled(tmp_path, "\n".join(polls)) == {"0": (8, 96), "1": (None, 10)}
