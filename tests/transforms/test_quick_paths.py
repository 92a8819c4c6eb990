"""Checks that the quick paths of `rate` and of plain limits agree with the careful ones."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustream.formats import jsonl, line
from gpustream.formats.jsonl_stream import StreamDecoder
from tests.support.records import sample, transform

VALUES = st.dictionaries(
    st.sampled_from(["pcie_replays", "retired_pages"]), st.integers(0, 4), min_size=1
) | st.fixed_dictionaries({"pcie_replays": st.integers(0, 4), "retired_pages": st.just(2)})
STEPS = st.lists(st.tuples(st.sampled_from([1, 1, 1, 2, 0, -1]), VALUES), max_size=40)


def samples(steps):
    second = 100
    return [sample(second := second + step, **values) for step, values in steps]


@pytest.mark.parametrize("text", ["{type: rate}", "{type: derivative, fields: pcie_replays}"])
@given(STEPS)
def test_the_quick_path_changes_no_rate(text, steps):
    quick, careful = transform(text), transform(text)
    assert quick.uses_quick_path
    careful.uses_quick_path = False
    expected = jsonl.encode_lines(careful.process(samples(steps)))
    assert jsonl.encode_lines(quick.process(samples(steps))) == expected
    assert quick.snapshot() == careful.snapshot()


@given(STEPS)
def test_rates_are_those_of_a_transform_that_is_restored_for_each_sample(steps):
    records, expected, state = samples(steps), [], None
    for record in records:
        restored = transform("{type: rate}")
        if state:
            restored.restore(state)
        expected += restored.process([record])
        state = json.loads(json.dumps(restored.snapshot()))
    assert transform("{type: rate}").process(records) == expected


@given(STEPS)
def test_the_limit_precheck_changes_no_alert(steps):
    high = "{name: a, field: pcie_replays, above: 2, clear: 1, for: 1s}"
    low = "{name: b, field: retired_pages, below: 1}"
    quick, careful = (transform(f"{{type: threshold, rules: [{high}, {low}]}}") for _ in range(2))
    assert quick.rule_engine.quick_path
    careful.rule_engine.quick_path = None
    assert quick.process(samples(steps)) == careful.process(samples(steps))


@given(STEPS)
def test_compact_values_give_what_dicts_do(steps):
    def output(is_compact):
        decoder = StreamDecoder(1000, {})
        decoder.decode(jsonl.encode(sample(0, pcie_replays=0, retired_pages=0)))
        decode = decoder.decode if is_compact else jsonl.decode
        records = [decode(jsonl.encode(record)) for record in samples(steps)]
        rules = "{name: a, field: pcie_replays_rate, above: 1}"
        for text in (
            "{type: rate}",
            "{type: derivative, fields: pcie_replays}",
            f"{{type: threshold, rules: [{rules}]}}",
        ):
            records = transform(text).process(records)
        return [
            (
                json.loads(jsonl.encode(record)),
                sorted(line.encode(record).replace(b" ", b",").split(b",")),
            )
            for record in records
        ]

    assert output(True) == output(False)


@given(STEPS, st.lists(st.sampled_from([{}, {"note": "a\nb\r"}, {"x": math.nan}]), max_size=3))
def test_a_batch_gives_each_record_the_line_that_it_has_alone(steps, odd_values):
    decoder = StreamDecoder(1000, {})
    decoder.decode(jsonl.encode(sample(0, pcie_replays=0, retired_pages=0)))
    records = [sample(0, **values) for values in odd_values]
    records += [decoder.decode(jsonl.encode(record)) for record in samples(steps)]
    assert line.encode_each(records) == list(map(line.encode, records))


def test_a_series_with_shared_tags_is_forgotten_like_any_other():
    decoder, rate = StreamDecoder(1000, {}), transform("{type: rate}")
    decoder.decode(jsonl.encode(sample(0, pcie_replays=0)))

    def has_rate(second, gpu=0):
        decoded = decoder.decode(jsonl.encode(sample(second, gpu, pcie_replays=second)))
        return "pcie_replays_rate" in rate.process([decoded])[0].values

    assert [has_rate(1), has_rate(2)] == [False, True]
    rate.forget("n1")
    assert [has_rate(3), has_rate(4)] == [False, True]
    # A new series makes its host drop those that have been silent for an hour.
    assert [has_rate(5000, gpu=1), has_rate(5001), has_rate(5002)] == [False, False, True]
