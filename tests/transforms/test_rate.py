from fractions import Fraction
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from tests.support.records import alert, sample, transform


def column(records, name):
    return [record.values.get(name) for record in records]


def test_nothing_for_a_first_value_or_across_a_reset():
    joules = [(0, 100.0), (2, 800.0), (3, 5.0), (4, 305.0), (5, 305.0)]
    out = transform("{type: rate}").process([sample(t, energy_joules=j) for t, j in joules])
    assert column(out, "energy_joules_rate") == [None, 350.0, None, 300.0, 0.0]
    assert column(out, "energy_joules") == [j for _, j in joules]


def test_series_and_fields_are_apart_and_gaps_are_spanned():
    out = transform("{type: rate}").process(
        [
            sample(0, pcie_replays=0, power_watts=1.0),
            sample(1, gpu=1, pcie_replays=500),
            sample(1, host="n2", pcie_replays=900),
            sample(2, up=0),
            sample(4, pcie_replays=10, power_watts=2.0),
        ]
    )
    assert column(out, "pcie_replays_rate") == [None, None, None, None, 2.5]
    assert "power_watts_rate" not in out[-1].values


def test_a_value_no_newer_than_the_last_is_ignored():
    counts = [(1, 10), (1, 99), (0, 0), (2, 20)]
    out = transform("{type: rate}").process([sample(t, pcie_replays=n) for t, n in counts])
    assert column(out, "pcie_replays_rate") == [None, None, None, 10.0]


def test_derivative_is_signed_and_takes_foreign_names():
    given = [sample(0, temperature_celsius=70.0), alert(1), sample(2, temperature_celsius=65.0)]
    out = transform("{type: derivative, fields: [DCGM_FI_DEV_GPU_TEMP]}").process(given)
    assert column(out, "temperature_celsius_derivative") == [None, None, -2.5]
    assert given[2].values == {"temperature_celsius": 65.0}, "the input is shared, so unchanged"


@given(
    st.integers(0, 2**64 - 10**7), st.lists(st.tuples(*[st.integers(1, 10**5)] * 2), max_size=50)
)
def test_rates_of_64_bit_counters_are_exact(count, steps):
    samples, micros = [sample(0, pcie_replays=count)], 0
    for elapsed, growth in steps:
        micros, count = micros + elapsed, count + growth
        samples.append(sample(micros / 1e6, pcie_replays=count))
    out = transform("{type: rate}").process(samples)
    assert column(out[1:], "pcie_replays_rate") == [
        float(Fraction(growth * 10**6, b.time_us - a.time_us))
        for (a, b), (_, growth) in zip(pairwise(samples), steps, strict=True)
    ]


def test_a_set_stands_for_its_counters():
    values = {"pcie_replays": 1, "pcie_link_width": 16, "energy_joules": 1.0}
    rate = transform("{type: rate, fields: [errors]}")
    _, second = rate.process([sample(0, **values), sample(1, **values)])
    assert second.values == values | {"pcie_replays_rate": 0.0}
