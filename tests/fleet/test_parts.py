"""The `kafka` source's decoder, clock and assignor, with no broker."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustream.compact import CompactValues
from gpustream.formats import jsonl, line
from gpustream.formats.jsonl_stream import StreamDecoder
from gpustream.sources.kafka import commits, legacy_offsets
from gpustream.sources.kafka.assignor import divide
from gpustream.sources.kafka.clock import PartitionClock
from tests.support.records import at, sample, tags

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
    clock = PartitionClock()
    hear(clock, 1, 0)
    assert clock.time_us == at(0)
    hear(clock, 2, 5000)  # a sample cannot be from after its message
    assert clock.time_us == at(2)
    clock.reach_end(at(3))
    assert (clock.time_us, watched(clock)) == (at(3), None)


def test_an_outage_and_the_backlog_after_it_are_nobodys_silence():
    clock = PartitionClock()
    hear(clock, 0, 0)
    for second in range(40):  # one agent is back, and sends ten minutes in forty seconds
        hear(clock, 600 + second, 16 * second)
        assert watched(clock) == 0
    for second in range(640, 660):
        hear(clock, second, second)
    assert watched(clock) == 19


def test_a_clock_that_is_ahead_cannot_take_the_partition_past_the_present():
    clock = PartitionClock()
    hear(clock, 0, 0, now=100)
    hear(clock, 3600, 3600, now=100)
    assert (clock.time_us, watched(clock)) == (at(100), 0)


@pytest.mark.parametrize(
    "text",
    ["", "someone else's", "gpustream/1 ", "gpustream/1 \0é", "gpustream/2 {", "gpustream/1 abcde"],
)
def test_other_metadata_says_nothing(text):
    assert legacy_offsets.note_in(text) is None
    assert commits.info_of(commits.Committed(7, text)) is None


@given(st.integers(0, 40), st.lists(st.sets(st.integers(0, 45)), min_size=1, max_size=7))
def test_partitions_are_divided_evenly_and_stay_where_they_can(count, claimed):
    shares = divide(count, {str(number): claim for number, claim in enumerate(claimed)})
    assert sorted(number for share in shares.values() for number in share) == list(range(count))
    assert max(map(len, shares.values())) - min(map(len, shares.values())) <= 1
    assert {name: set(share) for name, share in divide(count, shares).items()} == {
        name: set(share) for name, share in shares.items()
    }
    with_another = divide(count, shares | {"new": []})
    assert all(set(with_another[name]) <= set(share) for name, share in shares.items())
