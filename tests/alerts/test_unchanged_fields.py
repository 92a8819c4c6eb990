"""The quick path of `health` gives the alerts of the careful one."""

from hypothesis import given
from hypothesis import strategies as st

from gpustream.records import Record
from tests.support.records import at, sample, transform

HEALTHY = {
    "up": 1,
    "ecc_uncorrectable_errors": 0,
    "nvlink_recovery_errors": 2,
    "recovery_action": 0,
    "fabric_state": 3,
    "interconnect_links_up": 4,
    "row_remap_pending": 0,
    "energy_joules": 9e6,
}
CHANGES = st.one_of(
    st.sampled_from(["boot", "clear", "resume", "late"]),
    st.tuples(st.sampled_from([*HEALTHY]), st.sampled_from([None, 0, 1, 2, 3, 4, 5])),
)
STEPS = st.lists(st.tuples(st.integers(0, 2), CHANGES, st.sampled_from([1, 9, 100])), max_size=10)


def history(steps):
    gpus, now = [dict(HEALTHY) for _ in range(3)], 0
    for gpu, change, interval in steps:
        if change == "late":
            yield sample(now - 5, gpu, **HEALTHY | {"recovery_action": 1})
        elif isinstance(change, str):
            tags = {"host": "n1", "entity": "node", "id": "n1", "event": change}
            yield Record("event", at(now + 0.5), tags, {})
        else:
            name, value = change
            gpus[gpu][name] = value and type(HEALTHY[name])(value)
        for _ in range(6):
            now += interval
            for index, values in enumerate(gpus):
                yield sample(now, index, **{n: v for n, v in values.items() if v is not None})


@given(STEPS)
def test_it_changes_no_alert(steps):
    quick, careful = (transform("{type: health}") for _ in range(2))
    careful.rule_engine.quick_path = None
    records = list(history(steps))
    assert quick.process(records) == careful.process(records)
    assert quick.blind_spots() == careful.blind_spots()


def test_it_is_taken():
    health = transform("{type: health}")
    health.process(list(history([(0, "resume", 1)])))
    next_sample = sample(7, **HEALTHY)
    conditions = health.rule_engine.quick_path.conditions(
        health.rule_engine.states[next_sample.series], next_sample
    )
    assert {"link_down", "ecc_uncorrectable"}.isdisjoint(condition.name for condition in conditions)
    assert "slowdown" in {condition.name for condition in conditions}
