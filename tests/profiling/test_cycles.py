"""The detector, on series whose period is known, and the `cycle` transform."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from gpustream.profiling.cycles import find_cycle
from tests.support.records import sample, transform

SHAPES = {
    "square": lambda phase: phase % 1 < 0.5,
    "pulse": lambda phase: phase % 1 < 0.2,
    "sawtooth": lambda phase: phase % 1,
    "triangle": lambda phase: abs(2 * (phase % 1) - 1),
    "two humps": lambda phase: (phase % 1 < 0.3) + 0.4 * (abs(phase % 1 - 0.65) < 0.1),
}


def spacings(rng, count):
    even = np.arange(count, dtype=float)
    yield even
    yield even + rng.uniform(-0.3, 0.3, count)
    yield even[rng.random(count) > 0.15]
    yield even[(even < 0.4 * count) | (even > 0.55 * count)]


@pytest.mark.parametrize("count", [60, 120, 1000])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_period_is_found_at_any_length_spacing_and_scale(shape, count):
    rng, hits = np.random.default_rng(count), []
    for _ in range(25):
        period, scale = np.exp(rng.uniform(np.log(6), np.log(count / 3))), 10 ** rng.uniform(-2, 2)
        for times in spacings(rng, count):
            load = SHAPES[shape](times / period + rng.random()) + rng.normal(0, 0.05, len(times))
            found = find_cycle(1e9 + times * scale, np.round(20 + 60 * load + times / count * 10))
            hits.append(found.period == approx(period * scale, rel=0.1))
    assert np.mean(hits) >= (0.8 if count < 100 else 0.9)


@pytest.mark.parametrize("count", [40, 120, 1000])
def test_noise_drift_and_single_events_are_no_cycles(count):
    rng, alarms = np.random.default_rng(count), []
    for _ in range(40):
        for times in spacings(rng, count):
            noise, (first, last) = rng.normal(0, 1, len(times)), sorted(rng.choice(times, 2))
            burst = 50 * ((first <= times) & (times < last))
            spikes = 50 * np.isin(times, (first, last))
            for load in (8 * noise, np.cumsum(noise), burst + noise, spikes, times / count * 9):
                alarms.append(find_cycle(times, np.round(40 + load)).verdict == "cyclic")
    assert np.mean(alarms) <= 0.01


def test_smooth_noise_is_seldom_a_cycle():
    rng, lag = np.random.default_rng(0), 0.8 ** np.arange(40)
    smooth = (np.convolve(np.convolve(rng.normal(size=200), lag), lag)[80:200] for _ in range(200))
    assert sum(find_cycle(range(120), values).verdict == "cyclic" for values in smooth) <= 8


def test_a_small_cycle_shows_after_a_jobs_start_and_across_a_long_pause():
    times = np.arange(120)
    load = (80 + 10 * (times % 12 < 6)) * (times >= 20)
    assert find_cycle(times, load).period == approx(12, rel=0.05)
    assert find_cycle(times + 1e7 * (times >= 60), times % 12).period == approx(12, rel=0.05)


@pytest.mark.parametrize(
    ("period", "count"), [(4, 120), (40, 120), (4, 24), (3000, 9000), (7, 200_000)]
)
def test_the_ends_of_the_range(period, count):
    times = np.arange(count)
    assert find_cycle(times, 80 * (times % period < period / 2)).period == approx(period, rel=0.05)


def test_a_sensors_refresh_steps_are_no_cycle_but_a_cycle_shows_through_them():
    rng, times = np.random.default_rng(0), np.arange(0, 12, 0.013)
    refreshes = (times / 0.104).astype(int)
    for readings in (
        rng.normal(200, 20, 120),
        np.linspace(50, 300, 120),
        np.cumsum(rng.normal(0, 5, 120)),
    ):
        assert find_cycle(times, readings[refreshes]).verdict == "no_cycle"
    wave = 200 + 50 * np.sin(refreshes * 0.104 * 2 * np.pi / 1.5)
    assert find_cycle(times, wave).period == approx(1.5, rel=0.05)


@given(st.lists(st.tuples(st.integers(1, 10**9), st.floats()), max_size=60))
def test_any_series_gets_an_answer(points):
    found = find_cycle(np.cumsum([gap for gap, _ in points]) / 1e3, [value for _, value in points])
    assert found.verdict == "too_little_data" or len(points) >= 24
    assert (found.verdict == "cyclic") == (found.period is not None and 0 <= found.strength <= 1)


def test_the_transform_judges_each_gpu_now_and_then():
    stream = []
    for t in range(1, 331):
        stream.append(sample(t, 0, memory_util_percent=70.0 * (t % 20 < 8 and t < 170)))
        stream += [sample(t, 1, memory_util_percent=30.0), sample(t, 2, up=0)]
    judged = [r for r in transform("{type: cycle}").process(stream) if "cycle_peak" in r.values]
    busy, steady = ([r.values for r in judged if r.tags["index"] == gpu] for gpu in "01")
    assert len(busy) == len(steady) == len(judged) / 2 == 11
    assert [values.get("cyclic") for values in steady] == [None] * 3 + [0] * 8
    assert (busy[4]["cyclic"], busy[4]["cycle_period_seconds"], busy[4]["cycle_peak"]) == (
        1,
        20,
        70,
    )
    assert busy[4]["cycle_strength"] > 0.9
    assert busy[-1] == {"memory_util_percent": 0, "cyclic": 0, "cycle_peak": 0}
