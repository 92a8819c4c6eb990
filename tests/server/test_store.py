"""Checks the arithmetic of the server's database, and what it forgets."""

import contextlib
import sqlite3
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpustream import hostlist
from gpustream.server import store
from gpustream.server.readings import Readings
from gpustream.server.store import history, jobs, usage
from tests.support.cluster_server import DAY_US, HOUR_US, ending, fault, job

NOW_US = 20_000 * DAY_US
SCHEMA = Path(store.__file__).with_name("schema.sql").read_text()


@contextlib.contextmanager
def database():
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.executescript(SCHEMA)
        yield db


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 120), st.integers(1, 80)), min_size=1, max_size=8),
    st.integers(0, 200),
    st.integers(1, 200),
    st.randoms(use_true_random=False),
)
def test_usage_is_each_jobs_time_in_the_period_in_any_order_of_records(spans, since, length, rng):
    records = [
        job("n1", str(number), NOW_US + start * HOUR_US, hours * 3600 * share, state, gpus=1)
        for number, (start, hours) in enumerate(spans)
        for share, state in ((0.25, "running"), (0.5, "running"), (1, "ended"), (1, "ended"))
    ]
    rng.shuffle(records)
    with database() as db:
        for record in records:
            jobs.add(db, record, NOW_US)
        rows = usage.report(
            db, "user", NOW_US + since * HOUR_US, NOW_US + (since + length) * HOUR_US
        )
    wanted = sum(
        max(0, min(start + hours, since + length) - max(start, since)) for start, hours in spans
    )
    assert sum(row.gpu_hours for row in rows) == pytest.approx(wanted, abs=1e-5)


@settings(max_examples=60)
@given(st.text(max_size=30))
def test_any_search_text_is_only_words(text):
    with database() as db:
        history.add_firing(db, alert := fault("n1", message=f"before {text} after"), "", NOW_US)
        found = history.find(db, history.Search(text=f'{text} "after'))
    assert [entry.record for entry in found] in ([alert], []) and (found or not text.isascii())


def test_old_history_goes_but_never_an_alert_that_is_still_firing():
    old_us = NOW_US - 401 * DAY_US
    over, firing, recent = fault("n1", time_us=old_us), fault("n2", time_us=old_us), fault("n3")
    with database() as db:
        for alert in (over, firing, recent):
            history.add_firing(db, alert, "", min(alert.time_us, NOW_US))
        history.add_resolution(db, ending(over, time_us=old_us + 1), False)
        jobs.add(db, job("n1", "7", old_us, 60), old_us)
        limit_us = NOW_US - 400 * DAY_US
        assert (history.prune(db, limit_us, 9), jobs.prune(db, limit_us, 9)) == (1, 1)
        assert [entry.record for entry in history.find(db, history.Search())] == [recent, firing]
        assert usage.report(db, "user", 0, NOW_US) == []


@given(st.floats(0, 2000))
def test_a_reading_keeps_three_digits_and_an_unknown_value_stays_absent(watts):
    readings = Readings()
    readings.add(1000, {"power_watts": watts, "gpu_util_percent": None})
    assert readings.latest().values() == {"power_watts": pytest.approx(watts, rel=1e-3, abs=0.01)}


@given(
    st.sets(st.from_regex(r"(n|gpu-|r[12]n)(0{0,2}[0-9]{1,3})?(\.ib)?", fullmatch=True), min_size=1)
)
def test_a_host_list_expands_to_the_hosts_that_it_was_made_from(hosts):
    assert sorted(hostlist.expand(hostlist.compress(hosts))) == sorted(hosts)


@pytest.mark.parametrize("text", ["", "n[1-", "n[4-1]", "n[a]", "n[1-999999]", "n[1-999][1-999]"])
def test_a_malformed_or_huge_host_list_is_refused(text):
    with pytest.raises(ValueError):
        hostlist.expand(text)
