"""Neither batching, nor clock ticks, nor a restart from a snapshot changes what comes out."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.records import at, sample, transform

TRANSFORMS = [
    "{type: rate, fields: [x]}",
    "{type: derivative, fields: [x]}",
    "{type: aggregate, every: 2s, extremes: [x]}",
    "{type: threshold, rules: [{name: r, field: x, above: 4, clear: 2, for: 1s}]}",
    "{type: threshold, rules: [{name: r, field: x, increase: 6, within: 3s}]}",
]
STEPS = st.lists(
    st.tuples(
        st.integers(0, 2),
        st.integers(1, 2500),
        st.integers(0, 8),
        st.sampled_from(["", "tick", "restart"]),
    ),
    max_size=30,
)


@pytest.mark.parametrize("yaml", TRANSFORMS)
@given(steps=STEPS)
def test_the_records_are_the_whole_story(yaml, steps):
    live, out, samples, now = transform(yaml), [], [], 0
    for gpu, milliseconds, value, interruption in steps:
        now += milliseconds / 1000
        if interruption == "tick":
            out += live.advance(at(now - 1), "n1")
        elif interruption == "restart":
            saved, live = json.dumps(live.snapshot()), transform(yaml)
            live.restore(json.loads(saved))
        samples.append(sample(now, gpu, x=value))
        out += live.process(samples[-1:])
    replayed = transform(yaml)
    end = at(now + 60)
    assert out + live.advance(end, "n1") == replayed.process(samples) + replayed.advance(end, "n1")


def test_a_newer_snapshot_is_refused():
    with pytest.raises(ValueError, match="version 2"):
        transform(TRANSFORMS[0]).restore({"v": 2, "series": []})
