"""The `kafka` source's decoder, clock and note, with no broker."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustream.compact import CompactValues
from gpustream.formats import jsonl, line
from gpustream.formats.jsonl_stream import StreamDecoder
from gpustream.records import Record
from gpustream.sources.kafka import handover
from gpustream.sources.kafka.clock import PartitionClock
from gpustream.sources.partitions import HandedAlert
from tests.support.records import alert, at, sample, tags

ODD = st.sampled_from([None, True, "x", [], 85, 85.0, 85.5, -1, 2**63, 2**64, 1e300, 10**400])
NAMES = st.sampled_from(["up", "power_watts", "driver_version", "new_field", "odd name", "_x"])
CHANGES = st.one_of(
    st.fixed_dictionaries({"values": st.dictionaries(NAMES, ODD)}),
    st.fixed_dictionaries({"values": st.fixed_dictionaries({"up": ODD, "power_watts": ODD})}),
    st.dictionaries(st.sampled_from(["v", "kind", "time_us", "tags", "trace"]), ODD),
    st.sampled_from([{}, {"tags": tags(1)}, {"tags": {"host": "n1"}}, {"tags": tags(index=1)}]),
)


def outcome(decode, data):
    try:
        record = decode(data)
    except jsonl.BadRecord as error:
        return str(error)
    written = json.loads(jsonl.encode(record), parse_float=str)
    return written, sorted(line.encode(record).replace(b" ", b",").split(b","))


@given(st.lists(CHANGES, max_size=20))
def test_the_quick_decoder_gives_what_the_careful_one_does(changes):
    decoder, usual = StreamDecoder(10_000, {"site": "a"}), sample(0, up=1, power_watts=1.5)
    decoder.decode(jsonl.encode(usual))
    assert isinstance(decoder.decode(jsonl.encode(usual)).values, CompactValues)
    for change in changes:
        data = json.dumps(json.loads(jsonl.encode(usual)) | change).encode()
        expected = outcome(lambda data: jsonl.decode(data).with_tags({"site": "a"}), data)
        assert outcome(decoder.decode, data) == expected


def test_the_tags_of_a_series_are_shared_until_it_has_gone():
    decoder, data = StreamDecoder(1000, {}), jsonl.encode(sample(0, up=1))
    first = decoder.decode(data).tags
    decoder.age(at(600))
    assert decoder.decode(data).tags is first
    decoder.age(at(1200))
    decoder.age(at(1800))
    assert decoder.decode(data).tags is not first


def watched(clock):
    return (clock.time_us - clock.watched_since_us) / 1e6 if clock.watched_since_us else None


def hear(clock, sent, newest, now=10_000):
    clock.hear([at(sent)], at(newest), at(now))


def test_a_partitions_time_follows_its_records_and_at_its_end_the_clock():
    clock = PartitionClock(is_taken_over=False)
    hear(clock, 1, 0)
    assert clock.time_us == at(0)
    hear(clock, 2, 5000)  # a sample cannot be from after its message
    assert clock.time_us == at(2)
    clock.reach_end(at(3))
    assert (clock.time_us, watched(clock)) == (at(3), None)


def test_an_outage_and_the_backlog_after_it_are_nobodys_silence():
    clock = PartitionClock(is_taken_over=False)
    hear(clock, 0, 0)
    for second in range(40):  # one agent is back, and sends ten minutes in forty seconds
        hear(clock, 600 + second, 16 * second)
        assert watched(clock) == 0
    for second in range(640, 660):
        hear(clock, second, second)
    assert watched(clock) == 19


def test_a_clock_that_is_ahead_cannot_take_the_partition_past_the_present():
    clock = PartitionClock(is_taken_over=False)
    hear(clock, 0, 0, now=100)
    hear(clock, 3600, 3600, now=100)
    assert (clock.time_us, watched(clock)) == (at(100), 0)


def firing(number, is_own):
    dice = random.Random(number)
    one = alert(dice.random() * 1e5, alert_id=dice.randbytes(8).hex())
    return HandedAlert(
        Record("alert", one.time_us, one.tags | {"id": dice.randbytes(16).hex()}, one.values),
        is_own,
    )


@given(st.integers(0, 200), st.integers(200, 5000))
def test_a_note_keeps_what_fits_and_the_pipelines_own_alerts_first(count, room):
    alerts = [firing(number, number % 2 == 0) for number in range(count)]
    text, left_out = handover.encode(handover.HandOverNote(7, alerts), room)
    found = handover.decode(text)
    assert len(text) <= room and found.delivered == 7
    assert len(found.alerts) + left_out == count and all(one in alerts for one in found.alerts)
    assert sum(one.is_own for one in found.alerts) == min(len(found.alerts), (count + 1) // 2)


@pytest.mark.parametrize(
    "text", ["", "someone else's", "gpustream/1 ", "gpustream/1 \0é", "gpustream/1 abcde"]
)
def test_other_metadata_is_no_note(text):
    assert handover.decode(text) is None
