"""What the fuzzer has found, each cut down to its cause."""

import json

import pytest

from gpustream.formats import csv
from gpustream.formats.prometheus import counters, series
from gpustream.recordings import smi_columns
from gpustream.sources.jobs import pod_resources
from tests.fuzz import prometheus_answers
from tests.standins import kubelet
from tests.support.records import sample
from tests.support.tables import records

ROWS = csv.encode_lines([sample(0, up=1)])


def test_gpustreams_own_header_may_follow_a_cell_that_begins_with_a_digit():
    assert records(b"1st," + csv.HEADER + b"a," + ROWS) == [sample(0, up=1)]


def test_joined_files_of_gpustreams_own_may_differ_in_their_delimiter():
    later = csv.HEADER + csv.encode_lines([sample(1, up=1)])
    found = records(csv.HEADER + ROWS + later.replace(b",", b";"))
    assert found == [sample(0, up=1), sample(1, up=1)]


def test_a_time_too_late_for_a_record_is_a_bad_line():
    found = records("timestamp, memory.used\n9223372036854775807, 5\n1780000000, 7\n")
    assert [record.time_us for record in found] == [1_780_000_000_000_000]


@pytest.mark.parametrize("tag", ["host", "entity", "id"])
def test_an_empty_label_is_a_missing_one(tag):
    labels = {"__name__": "gpustream_power_watts", "host": "n1", "entity": "gpu", "id": "GPU-a"}
    assert series.meaning(labels)
    assert series.meaning(labels | {tag: ""}) is None


def test_an_index_of_rdcs_that_names_no_gpu_is_no_gpus_series():
    assert series.meaning({"__name__": "power_usage", "gpu_index": "g0.1"})
    assert series.meaning({"__name__": "power_usage", "gpu_index": "g.1"}) is None


def test_a_heading_of_endless_brackets_is_no_column():
    """The search for its unit took quadratic time, which for this heading is hours."""
    assert smi_columns.find("memory.used" + " [M" * 300_000) is None


def test_a_bad_row_of_endless_blanks_is_skipped():
    found = records("#Entity  POWER\nGPU 0    70.5\nSw" + " " * 1_000_000 + "itch\n")
    assert [record.values["power_watts"] for record in found] == [70.5]


def test_a_counters_line_of_endless_blanks_is_refused():
    with pytest.raises(ValueError, match="line 1: it is longer than 8,192 characters"):
        counters.parse(" " * 1_000_000 + "two words")


def test_a_container_may_hold_a_device_for_each_mib_of_a_gpu():
    """Each device searched all the others for its resource's name, in quadratic time."""
    devices = [f"GPU-0-{number}" for number in range(80_000)]
    answer = kubelet.encode_one_container("gpu-mem", devices)
    assert [grant.device for grant in pod_resources.grants(answer)] == devices


@pytest.mark.parametrize(
    ("seconds", "text", "values", "skipped"),
    [
        (1, "many", [], 1),
        (1, "1e308", [], 1),
        (1e308, "1", [], 1),
        (1, "1e-9999999999", [0.0], 0),
        (1, "0" * 5000 + "1", [100.0], 0),
        (1, "NaN", [], 0),
    ],
    ids=lambda value: str(value)[:14],
)
async def test_a_value_from_prometheus_is_read_or_counted(seconds, text, values, skipped):
    metric = {"__name__": "DCGM_FI_PROF_SM_ACTIVE", "gpu": "0"}
    result = [{"metric": metric, "values": [[prometheus_answers.START + seconds, text]]}]
    found, figures = await prometheus_answers.read(
        json.dumps({"data": {"result": result}}).encode()
    )
    assert [record.values["sm_active_percent"] for record in found] == values
    assert figures == {"records_skipped": skipped}
