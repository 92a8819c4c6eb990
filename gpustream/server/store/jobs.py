"""Stores each host's latest record of each job, and keeps the jobs' totals in step with those."""

from collections.abc import Collection
from sqlite3 import Connection
from typing import Any, NamedTuple

import msgspec

from gpustream.formats import jsonl
from gpustream.hostlist import natural_key
from gpustream.records import Record
from gpustream.server.store import usage
from gpustream.server.store.job_totals import Totals, end_of, is_lost, is_running

# A new host of a job is compared with this many of the latest runs that have its id.
_MOST_RUNS = 20
_decode_totals = msgspec.json.Decoder(Totals).decode


class Run(NamedTuple):
    """This is one run of a job."""

    number: int
    totals: Record


class JobSearch(NamedTuple):
    """This chooses runs. A text that is empty matches anything."""

    job_id: str = ""
    user: str = ""
    account: str = ""
    namespace: str = ""
    only_running: bool = False
    limit: int = 200


def add(db: Connection, record: Record, now_us: int) -> None:
    """Store a job's record, unless a later one of the same host is there already."""
    key = record.tags["host"], record.tags["id"], record.values["start_us"]
    query = "SELECT job, record FROM job_hosts WHERE host = ? AND job_id = ? AND start_us = ?"
    if not (found := db.execute(query, key).fetchone()):
        _store(db, _run_of(db, record), None, record, now_us)
    elif _progress(record) > _progress(old := jsonl.decode(found[1])):
        _store(db, found[0], old, record, now_us)


def is_new(db: Connection, record: Record) -> bool:
    """Return whether this record would take the place of the one that is stored."""
    key = record.tags["host"], record.tags["id"], record.values["start_us"]
    query = "SELECT record FROM job_hosts WHERE host = ? AND job_id = ? AND start_us = ?"
    rows = db.execute(query, key).fetchall()
    return not rows or _progress(record) > _progress(jsonl.decode(rows[0][0]))


def end_lost(
    db: Connection, host: str, stored_before_us: int, running_ids: Collection[str] = ()
) -> None:
    """End a host's jobs at their last records, if those were stored before this time.

    The jobs with `running_ids` are left alone. Any later record makes a job run again.
    """
    rows = db.execute(
        "SELECT job, record, stored_us FROM job_hosts INDEXED BY running_job_hosts "
        "WHERE is_running AND host = ? AND stored_us < ?",
        (host, stored_before_us),
    ).fetchall()
    for number, data, stored_us in rows:
        if (last := jsonl.decode(data)).tags["id"] not in running_ids:
            lost = last.with_values(last.values | {"state": "ended", "reason": "lost"})
            _store(db, number, last, lost, stored_us)


def hosts_with_quiet_jobs(db: Connection, stored_before_us: int) -> list[str]:
    """Return the hosts of the running jobs that have had no record since this time."""
    query = "SELECT DISTINCT host FROM job_hosts WHERE is_running AND stored_us < ?"
    return [host for (host,) in db.execute(query, (stored_before_us,))]


def find(db: Connection, search: JobSearch) -> list[Run]:
    """Return the runs that match: those that are running, and then those that ended last."""
    given = {name: text for name, text in search._asdict().items() if text and type(text) is str}
    conditions = "".join(f" AND {name} = :{name}" for name in given)
    rows = db.execute(
        "SELECT id, job_id, totals FROM jobs INDEXED BY running_jobs "
        f"WHERE running_hosts > 0 {conditions} ORDER BY start_us DESC LIMIT :limit",
        given | {"limit": search.limit},
    ).fetchall()
    if not search.only_running:
        rows += db.execute(
            "SELECT id, job_id, totals FROM jobs "
            f"WHERE +running_hosts = 0 {conditions} ORDER BY end_us DESC LIMIT :limit",
            given | {"limit": search.limit - len(rows)},
        )
    return [_run(db, *row) for row in rows]


def on_host(db: Connection, host: str, since_us: int, until_us: int, limit: int) -> list[Record]:
    """Return a host's own records of the jobs that ran there in a period, the latest first."""
    rows = db.execute(
        "SELECT record FROM job_hosts INDEXED BY job_hosts_by_end WHERE host = ?1 "
        "AND (end_us >= ?2 OR is_running) AND start_us <= ?3 ORDER BY end_us DESC LIMIT ?4",
        (host, since_us, until_us, limit),
    )
    return [jsonl.decode(data) for (data,) in rows]


def hosts_of_run(db: Connection, number: int) -> list[Record]:
    """Return each host's own record of one run, in the order of the hosts."""
    rows = db.execute("SELECT record FROM job_hosts WHERE job = ?", (number,))
    records = (jsonl.decode(data) for (data,) in rows)
    return sorted(records, key=lambda record: natural_key(record.tags["host"]))


def prune(db: Connection, before_us: int, most_rows: int) -> int:
    """Delete some runs that both ended and were stored before this time. Return how many."""
    rows = db.execute(
        "SELECT id, totals FROM jobs WHERE end_us < ?1 AND stored_us < ?1 LIMIT ?2",
        (before_us, most_rows),
    ).fetchall()
    for number, totals in rows:
        usage.count(db, _decode_totals(totals), -1)
        db.execute("DELETE FROM job_hosts WHERE job = ?", (number,))
        db.execute("DELETE FROM jobs WHERE id = ?", (number,))
    return len(rows)


def _progress(record: Record) -> tuple[bool, float, int]:
    """Return a key by which a host's records of one job are in the order in which it made them."""
    has_ended = not is_running(record) and not is_lost(record)
    # The duration keeps growing even if the node's clock is set back.
    return has_ended, float(record.values.get("duration_seconds", 0)), record.time_us


def _run_of(db: Connection, record: Record) -> int | None:
    """Return the number of the run that a host's first record belongs to, if that has begun."""
    rows = db.execute(
        "SELECT id, totals, EXISTS (SELECT 1 FROM job_hosts WHERE job = jobs.id AND host = ?) "
        "FROM jobs WHERE job_id = ? ORDER BY end_us DESC LIMIT ?",
        (record.tags["host"], record.tags["id"], _MOST_RUNS),
    ).fetchall()
    start_us = int(record.values["start_us"])
    # A job that starts again on a host is a new run, so a run has each host only once.
    runs = ((number, _decode_totals(data)) for number, data, has_host in rows if not has_host)
    distances = {
        number: abs(totals.start_us - start_us)
        for number, totals in runs
        if totals.is_run_of(record)
    }
    return min(distances, key=distances.__getitem__, default=None)


def _store(
    db: Connection, number: int | None, old: Record | None, record: Record, now_us: int
) -> None:
    """Put a host's record in place of `old`, in the run with this number or else in a new one."""
    totals, job_id = Totals.beginning_with(record), record.tags["id"]
    if number is not None:
        [(data,)] = db.execute("SELECT totals FROM jobs WHERE id = ?", (number,))
        usage.count(db, totals := _decode_totals(data), -1)
    totals.replace(old, record)
    usage.count(db, totals, 1)
    columns: list[Any] = [number, job_id, *usage.owner_of(totals), totals.start_us, totals.end_us]
    columns += [totals.running_hosts, *usage.figures_of(totals), now_us]
    number = db.execute(
        "REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (*columns, msgspec.json.encode(totals)),
    ).lastrowid
    db.execute(
        "INSERT INTO job_hosts VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8) "
        "ON CONFLICT (host, job_id, start_us) "
        "DO UPDATE SET end_us = ?5, is_running = ?6, stored_us = ?7, record = ?8",
        (
            *(record.tags["host"], job_id, record.values["start_us"], number, end_of(record)),
            *(is_running(record), now_us, jsonl.encode(record)),
        ),
    )


def _run(db: Connection, number: int, job_id: str, totals: bytes) -> Run:
    hosts = [host for (host,) in db.execute("SELECT host FROM job_hosts WHERE job = ?", (number,))]
    return Run(number, _decode_totals(totals).record(job_id, hosts))
