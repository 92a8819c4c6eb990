import csv
import io
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustream.formats import csv as csv_format
from gpustream.formats import jsonl, line, text
from gpustream.formats.encoders import ENCODERS
from gpustream.formats.prometheus.dialect import ScrapeInput
from gpustream.formats.prometheus.native import Native
from gpustream.formats.prometheus.tally import Tally
from gpustream.formats.prometheus.text import Page
from gpustream.net.server import json_response
from gpustream.records import Record
from gpustream.sinks.alertmanager.updates import labels_of
from gpustream.sinks.webhook import discord, slack, teams
from tests.support import strategies
from tests.support.records import alert, at, sample, tags


def test_the_json_envelope():
    assert jsonl.encode(sample(0, up=1, power_watts=612.0)) == (
        b'{"v":1,"kind":"sample","time_us":1766635200000000,'
        b'"tags":{"host":"n1","entity":"gpu","id":"GPU-0","index":"0"},'
        b'"values":{"up":1,"power_watts":612.0}}'
    )


@given(strategies.records)
def test_json_round_trips_to_the_same_bytes(record):
    encoded = jsonl.encode(record)
    assert b"\n" not in encoded
    assert json.loads(encoded)["values"] == record.values
    assert jsonl.decode(encoded) == record
    assert jsonl.encode(jsonl.decode(encoded)) == encoded


def decode(**changes):
    whole = json.loads(jsonl.encode(sample(0, up=1))) | changes
    return jsonl.decode(json.dumps({k: v for k, v in whole.items() if v != "omit"}).encode())


def test_decoding_restores_the_types_that_jq_loses():
    given = {"power_watts": 85, "sm_clock_mhz": 1980.0, "pcie_replays_rate": 0, "own": 3, "x": None}
    values = decode(values=given, later_key=1).values
    assert repr(values) == repr(
        {"power_watts": 85.0, "sm_clock_mhz": 1980, "pcie_replays_rate": 0.0, "own": 3}
    )
    assert repr(decode(kind="alert", values={"value": 85}).values) == "{'value': 85.0}"
    assert jsonl.encode(decode(v=1.0, time_us=float(at(0)))) == jsonl.encode(sample(0, up=1))


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"v": 2}, "version 2"),
        ({"v": "omit"}, "`v`"),
        ({"kind": "other"}, "kind"),
        ({"time_us": 1766635200000000000}, "not whole microseconds"),
        ({"time_us": 1766635200.5}, "not whole microseconds"),
        ({"tags": {"host": "n1"}}, "'entity' is missing"),
        ({"tags": tags(index=0)}, "tags"),
        ({"values": {}}, "no values"),
        ({"values": {"up": True}}, "bool"),
        ({"values": {"up": 0.5}}, "'up' must be a whole number"),
        ({"values": {"power_watts": "85"}}, "'power_watts' must be a number"),
        ({"values": {"power_watts": float("nan")}}, "malformed"),
        ({"values": {"pcie_replays": 2**64}}, "64 bits"),
        ({"values": {"pcie_replays": 1e30}}, "64 bits"),
        ({"values": {"power_watts": 10**400}}, "64 bits"),
    ],
)
def test_bad_records(changes, said):
    with pytest.raises(jsonl.BadRecord, match=said):
        decode(**changes)


@given(strategies.records, st.data())
def test_damaged_json_is_a_record_or_a_bad_record(record, data):
    encoded = bytearray(jsonl.encode(record))
    position = data.draw(st.integers(0, len(encoded) - 1))
    encoded[position : position + 2] = data.draw(st.binary(max_size=3))
    try:
        assert jsonl.decode(bytes(encoded)).values
    except jsonl.BadRecord as error:
        assert str(error)


def test_line_protocol():
    assert line.encode_lines([sample(0, up=1, power_watts=612.0), alert(1)]).decode() == (
        "gpu,entity=gpu,host=n1,id=GPU-0,index=0 up=1i,power_watts=612.0 1766635200000000000\n"
        "gpu_alert,entity=gpu,host=n1,id=GPU-0,index=0,rule=hot,severity=critical "
        'alert_id="a1",state="firing",message="hot" 1766635201000000000\n'
    )
    other = Record("sample", 1, tags(entity="mig", time="t", _x="u", empty=""), {"100%": 1})
    assert line.encode(other) == (
        b"gpu_mig,entity=mig,host=n1,id=GPU-0,index=0,x_x=u,xtime=t 100%=1i 1000"
    )


@given(st.dictionaries(st.sampled_from("abcdef"), st.integers(-(2**63), 2**64 - 1) | st.floats()))
def test_every_finite_number_is_written_exactly(values):
    encoded = line.encode(sample(0, **values)).decode()
    pairs = (pair.split("=") for pair in encoded.split(" ")[1].split(",")) if encoded else ()
    written = {k: float(v) if v[-1].isdigit() else int(v.strip('i"')) for k, v in pairs}
    is_large = {k: type(v) is int and v >= 2**63 for k, v in values.items()}
    assert repr(written) == repr(
        {k + "_text" * is_large[k]: v for k, v in values.items() if v - v == 0}
    )


def test_no_format_passes_on_a_control_character_or_a_direction_mark():
    bidi = "\u061c\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
    name = f"é\x1b[2J\x07\r\x7f\x85\x9b\u2028\u2029{bidi}"
    own = tags(host=name, job_id=name) | {name: "x"}
    records = [
        Record("sample", 0, own, {name: 1, "driver_version": name}),
        Record("alert", 0, own | {"rule": name}, {"message": name, "detail": name}),
    ]
    Native().write(page := Page(), ScrapeInput(records[:1], records[1:], [], Tally(), 0.0))
    outputs = [encoder.encode(records) for encoder in ENCODERS.values()]
    outputs += [chat.encode(records[1]) for chat in (slack, teams, discord)]
    outputs.append(dict(labels_of(records[0]))["job_id"].encode())
    for output in (*outputs, page.encode(), json_response(records).body):
        assert set(output.decode()) & set(name) <= set("é[2J")
        assert b"u200f" in output
    assert jsonl.decode(jsonl.encode(records[0])) == records[0]


@given(strategies.records)
def test_a_record_is_one_line_however_backslashes_are_read(record):
    encoded = line.encode(record).decode()
    if not encoded:
        return
    assert not re.search(r"[\0\n\r]", encoded)
    pairwise_escapes = re.match(r"(?:\\.|[^\\ ])*", encoded)[0]
    look_behind_escapes = re.split(r"(?<!\\) ", encoded)[0]
    assert pairwise_escapes == look_behind_escapes
    assert len(re.split(r"(?<!\\),", pairwise_escapes)) == 1 + sum(map(bool, record.tags.values()))


@given(strategies.records)
def test_csv_has_a_row_per_value_and_no_formula(record):
    data = (csv_format.HEADER + csv_format.encode_lines([record])).decode()
    rows = list(csv.DictReader(io.StringIO(data)))
    assert len(rows) == len(record.values) == data.count("\n") - 1
    for row, value in zip(rows, record.values.values(), strict=True):
        assert json.loads(row["tags"]).items() <= record.tags.items()
        if isinstance(value, str):
            assert not row["value"].lstrip().startswith(("=", "+", "-", "@"))
        else:
            assert type(value)(row["value"]) == value


def test_csv():
    record = Record("sample", at(0.5), tags(host="=cmd()", rack="7"), {"x": -1.5})
    assert csv_format.encode_lines([record]) == (
        b'2025-12-25T04:00:00.500000Z,sample,\'=cmd(),gpu,GPU-0,0,x,-1.5,"{""rack"":""7""}"\n'
    )


@given(strategies.records)
def test_text_cannot_steer_a_terminal(record):
    shown = text.encode_lines([record]).decode()
    assert len(shown.splitlines()) == 1
    assert not re.search(r"[\x00-\x1f\x7f-\x9f]", shown[:-1])


def test_text():
    records = [sample(0, up=1, memory_used_bytes=10 << 30), alert(0, action="reset_gpu")]
    assert [row.split(" ", 1)[1] for row in text.encode_lines(records).decode().splitlines()] == [
        "n1 gpu 0  up=1 memory_used_bytes=10GiB",
        "n1 gpu 0  ALERT firing critical hot: hot (action: reset_gpu)",
    ]
