import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustream.records import Record
from tests.support.records import EPOCH_US, at, sample, tags, transform


def threshold(rule, field="x"):
    return transform(f"{{type: threshold, rules: [{{name: r, field: {field}, {rule}}}]}}")


def alerts(records):
    return [record for record in records if record.kind == "alert"]


def story(rule, values):
    """What a rule says of one value a second; None is a sample without it."""
    judge = threshold(rule)
    samples = [sample(t, **({"up": 0} if v is None else {"x": v})) for t, v in enumerate(values)]
    out = judge.process(samples) + judge.advance(samples[-1].time_us, "n1") + judge.finish()
    assert [record for record in out if record.kind == "sample"] == samples
    return [((alert.time_us - EPOCH_US) / 1e6, alert.values["state"]) for alert in alerts(out)]


@pytest.mark.parametrize(
    ("rule", "values", "fires", "resolves"),
    [
        ("above: 85", [85, 86, 90, 85], 1, 3),
        ("above: 85, clear: 80", [86, 84, 86, 81, 80], 0, 4),
        ("below: 10, clear: 20", [10, 9, 19, 20], 1, 3),
        ("below: 0", [0, -1, 0], 1, 2),
        ("above: 85, for: 2s", [90, 90, 85, 90, 90, 90, 0], 5, 6),
        ("above: 85, clear: 80, for: 2s", [90, 83, 90, 90], None, None),
        ("above: 85, for: 2s", [90, None, 90, None, None], 2, None),
        ("above: 85, for: 2s", [90, None, None, None], None, None),
        ("above: 18446744073709551614", [2**64 - 2, 2**64 - 1], 1, None),
        ("bits: 0x60", [0x4, 0x24, 0x40, 0x4], 1, 3),
        ("bits: [sw_thermal, 8], for: 1s", [8, 0x20, 0], 1, 2),
        ("increase: 1, within: 3s", [500, 500, 500], None, None),
        ("increase: 1, within: 3s", [5, 6, 6, 7, 7, 7, 7, 7], 1, 6),
        ("increase: 1, within: 2s", [5, 6, 6, 7, 7], 1, None),
        ("increase: 1, within: 2s", [5, 6, None, None], 1, 3),
        ("increase: 3, within: 3s", [0, 1, 1, 2, 3, 3], None, None),
        ("increase: 3, within: 3s", [0, 1, 2, 3], 3, None),
        ("increase: 2, within: 9s", [50, 2], 1, None),
        ("increase: 1, within: 9s", [50, 0], None, None),
    ],
)
def test_when_rules_fire_and_resolve(rule, values, fires, resolves):
    expected = [(fires, "firing"), (resolves, "resolved")]
    assert story(rule, values) == [step for step in expected if step[0] is not None]


def test_a_firing_and_its_resolution():
    rule = "above: 85, clear: 80, for: 1s, severity: critical, action: reset_gpu"
    cooled = Record("sample", at(5), tags(job_id="9"), {"temperature_celsius": 79.0})
    hot = [sample(t, temperature_celsius=90.5) for t in (1, 2)]
    firing, resolved = alerts(threshold(rule, "DCGM_FI_DEV_GPU_TEMP").process([*hot, cooled]))
    assert firing.tags == resolved.tags == tags(rule="r", severity="critical")
    assert firing.values == {
        "alert_id": resolved.values["alert_id"],
        "state": "firing",
        "since_us": at(1),
        "message": "temperature_celsius is 90.5, above 85 for 1s",
        "field": "temperature_celsius",
        "value": 90.5,
        "action": "reset_gpu",
    }
    assert resolved.values == firing.values | {
        "state": "resolved",
        "reason": "recovered",
        "message": "temperature_celsius is back at 79",
        "value": 79.0,
    }


def test_an_increase_resolves_at_its_deadline_with_the_final_count():
    judge = threshold("increase: 1, within: 10m")
    [firing] = alerts(judge.process([sample(t, x=x) for t, x in [(0, 7), (1, 9), (60, 12)]]))
    assert judge.advance(at(659), "n1") == judge.advance(at(9999), "another") == []
    [resolved] = judge.advance(at(9999), "n1")
    assert (firing.values["count"], repr(firing.values["value"])) == (2, "9.0")
    assert (resolved.time_us, resolved.values["count"]) == (at(660), 5)
    assert resolved.values["reason"] == "quiet"


def test_growth_across_a_gap_fires_and_says_how_long_the_gap_was():
    out = threshold("increase: 32, within: 1m").process([sample(0, x=0), sample(3600, x=40)])
    assert [alert.values["message"] for alert in alerts(out)] == ["x rose by 40 within 1h"]


def test_old_and_repeated_samples_change_nothing():
    out = threshold("above: 1").process([sample(5, x=2), sample(5, x=0), sample(4, x=0)])
    assert len(alerts(out)) == 1


def test_the_window_stays_small_under_steady_growth():
    judge = threshold("increase: 1000000, within: 10s")
    judge.process([sample(step / 1000, x=step) for step in range(3000)])
    [(_, subject)] = judge.snapshot()["series"]
    assert len(subject["tracks"]["r"]["growth"]) <= 300


@given(
    st.sampled_from(["above: 4, clear: 2, for: 1s", "bits: 5", "increase: 4, within: 2s"]),
    st.lists(st.tuples(st.integers(0, 1), st.integers(1, 1500), st.integers(0, 8)), max_size=40),
)
def test_each_firing_has_exactly_one_resolution(rule, steps):
    judge, now, samples = threshold(rule), 0, []
    for gpu, milliseconds, value in steps:
        now += milliseconds / 1000
        samples.append(sample(now, gpu, x=value))
    samples += [sample(now + 1, gpu, x=0) for gpu in (0, 1)]
    out = alerts(judge.process(samples) + judge.advance(at(now + 9), "n1"))
    for gpu in "01":
        own = [alert for alert in out if alert.tags["index"] == gpu]
        assert [alert.values["state"] for alert in own] == ["firing", "resolved"] * (len(own) // 2)
        assert [a.values["alert_id"] for a in own[::2]] == [a.values["alert_id"] for a in own[1::2]]
        assert [alert.time_us for alert in own] == sorted({alert.time_us for alert in own})
    assert len({alert.values["alert_id"] for alert in out}) == len(out) // 2
