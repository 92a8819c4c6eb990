"""What the fuzzer has found, each cut down to its cause."""

import json

import pytest

from gpustream.formats import csv
from gpustream.formats.tables import smi_columns
from tests.fuzz import prometheus_answers
from tests.support.records import sample
from tests.support.tables import records

ROWS = csv.encode_lines([sample(0, up=1)])


def test_gpustreams_own_header_may_follow_a_cell_that_begins_with_a_digit():
    assert records(b"1st," + csv.HEADER + b"a," + ROWS) == [sample(0, up=1)]


def test_joined_files_of_gpustreams_own_may_differ_in_their_delimiter():
    later = csv.HEADER + csv.encode_lines([sample(1, up=1)])
    found = records(csv.HEADER + ROWS + later.replace(b",", b";"))
    assert found == [sample(0, up=1), sample(1, up=1)]


def test_a_heading_of_endless_brackets_is_no_column():
    """The search for its unit took quadratic time, which for this heading is hours."""
    assert smi_columns.find("memory.used" + " [M" * 300_000) is None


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
