"""The one-pass division of a GPU, against a division of each microsecond by itself."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from gpustream.jobs.sharing import shares
from gpustream.jobs.totals import DeviceUsage, Job

FRACTIONS = {"a": 3 / 7, "b": 1 / 7}
CLAIMS = st.tuples(
    st.sampled_from(["GPU", "a", "b"]),
    st.integers(1, 30),
    st.none() | st.integers(0, 30),
    st.sampled_from([0.0, 0.0, 0.5, 30.0, 100.0]),
)


def divided_by_hand(given_claims, since_us, until_us):
    totals = [Counter() for _ in given_claims]
    for now in range(since_us, until_us):
        present = {
            number: (device, load)
            for number, (device, start, length, load) in enumerate(given_claims)
            if start <= now and (length is None or now < start + length)
        }
        sliced = sum(FRACTIONS.get(device, 0) for device in {one[0] for one in present.values()})
        for number, (device, load) in present.items():
            loads = [other for own, other in present.values() if own == device]
            size = FRACTIONS.get(device, 1 - sliced)
            work = load / sum(loads) if sum(loads) else 1 / len(loads)
            totals[number].update(
                of_gpu=size / len(loads), of_work=work, of_energy=size * work, shared=len(loads) > 1
            )
    return totals


@given(st.lists(CLAIMS, min_size=1, max_size=6), st.integers(0, 20), st.integers(20, 50))
def test_each_holding_gets_the_sum_of_its_moments(given_claims, since_us, until_us):
    claims, loads = [], {}
    for number, (device, start, length, load) in enumerate(given_claims):
        job = Job({"id": str(number)}, start, start)
        job.stop_us = None if length is None else start + length
        tags = {"id": device} | ({} if device == "GPU" else {"parent": "GPU"})
        claims.append((job, DeviceUsage(tags, start, start)))
        loads[job.id, device] = load
    found = {id(one.holding): one for one in shares(claims, since_us, until_us, FRACTIONS, loads)}
    expected = divided_by_hand(given_claims, since_us, until_us)
    for (_, holding), wanted in zip(claims, expected, strict=True):
        share = found.get(id(holding))
        assert bool(share) == bool(wanted)
        for name, total in wanted.items():
            assert getattr(share, name) * (share.until_us - share.since_us) == approx(float(total))
