from collections import defaultdict
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.records import alert, at, sample, transform


def aggregate(more=""):
    return transform(f"{{type: aggregate, every: 10s, {more}}}")


def test_each_kind_of_field_has_its_own_summary():
    window = aggregate("extremes: [power_watts, sm_clock_mhz]")
    rows = [(1, 100.0, 5.0, 1980, 0x4), (9.9, 400.0, 9.0, 1200, 0x40)]
    names = ("power_watts", "energy_joules", "sm_clock_mhz", "clock_event_reasons")
    first, last = (sample(t, up=1, **dict(zip(names, row, strict=True))) for t, *row in rows)
    assert window.process([first, sample(5, up=0), alert(6), last]) == [alert(6)]
    [summary] = window.process([sample(10, up=1)])
    assert repr(summary) == repr(
        sample(
            10,
            up=0,
            power_watts=250.0,
            energy_joules=9.0,
            sm_clock_mhz=1200,
            clock_event_reasons=0x44,
            power_watts_min=100.0,
            power_watts_max=400.0,
            sm_clock_mhz_min=1200,
            sm_clock_mhz_max=1980,
        )
    )
    assert window.finish() == [sample(20, up=1)]


def test_a_quiet_window_closes_with_time_and_stays_closed(caplog):
    window = aggregate()
    window.process([sample(3, x=1.0), sample(3, x=9.0), sample(3, host="n2", x=2.0)])
    assert window.advance(at(9), "n1") == []
    assert window.advance(at(77), "n1") == [sample(10, x=1.0)]
    assert window.process([sample(4, x=5.0)]) == []
    assert "whose window has closed, the first from n1 gpu GPU-0" in caplog.text
    assert window.finish() == [sample(10, host="n2", x=2.0)]


def test_a_gpu_that_is_a_little_late_still_makes_its_window():
    window = aggregate()
    window.process([sample(8, x=1.0), sample(14, gpu=1, x=0.0), sample(9, x=3.0)])
    assert window.advance(at(15), "n1") == [sample(10, x=2.0)]


def test_extremes_in_a_recording_stay_extremes():
    window = aggregate("extremes: [x]")
    window.process([sample(1, x=2.0, x_min=1.0, x_max=9.0), sample(2, x=4.0, x_min=3.0, x_max=5.0)])
    assert window.finish() == [sample(10, x=3.0, x_min=1.0, x_max=9.0)]


def test_a_steady_value_stays_exact():
    window = aggregate()
    window.process([sample(t, x=0.1, huge=1e308) for t in range(7)])
    assert window.finish() == [sample(10, x=0.1, huge=1e308)]


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 99), st.floats(-1e6, 1e6)), max_size=60),
    st.booleans(),
)
def test_means_in_time_order_or_one_gpu_after_another(rows, by_gpu):
    rows = {(gpu, time): value for gpu, time, value in rows}
    order = sorted(rows, key=None if by_gpu else lambda key: key[1])
    window, expected = aggregate(), defaultdict(list)
    out = window.process([sample(time, gpu, x=rows[gpu, time]) for gpu, time in order])
    for (gpu, time), value in rows.items():
        expected[str(gpu), at(time // 10 * 10 + 10)].append(value)
    out += window.finish()
    assert len(out) == len(expected)
    assert {(r.tags["index"], r.time_us): r.values["x"] for r in out} == pytest.approx(
        {key: fmean(values) for key, values in expected.items()}, abs=1e-6
    )
