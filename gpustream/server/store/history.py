"""Stores alerts and events, and finds them by time, by their facts and by their words.

A row's id grows with its record's time, and every filter is a token in the full-text index. So any
combination of filters is one walk back through that index, which stops at the first page's end.
"""

import hashlib
import re
from collections.abc import Iterable
from sqlite3 import Connection
from typing import Any, Literal, NamedTuple

import msgspec

from gpustream.alerts.selection import hosts_of, missing_gpus
from gpustream.events import CONTROL_EVENTS, JOB_START, JOB_STOP
from gpustream.formats import jsonl
from gpustream.records import HOST_SILENT, SEVERITIES, Record, is_fault_of_node
from gpustream.server.grouping import cause_of
from gpustream.server.hosts import Acknowledgement, AlertKey, key_of
from gpustream.watch.selectors import normal_form

HALF_LIFE_US = 30 * 86_400_000_000
"""A fault counts half as much in the ranking of offenders once it is this much older."""
_WEIGHT_OF_RANK = (0.0, 1.0, 3.0)
# A fault's stored weight doubles with each half-life after this time, in 2026, so that it need
# never be updated. A float can hold that for 80 years on either side.
_WEIGHTS_EPOCH_US = 1_767_225_600_000_000
# A power brake on eight GPUs is one incident, so for their host the other seven count for little.
_SAME_CAUSE_US, _SHARE_FOR_SAME_CAUSE = 60_000_000, 0.1
# If more different causes than this come within a minute, a repeated one may score in full.
_MOST_FAULTS_COMPARED = 32
_SERIAL_BITS = 20
_LAST_ID = 2**63 - 1
_MOST_SEARCH_WORDS = 12
_SEARCHED_TAGS: tuple[str, ...] = (
    "host",
    "rule",
    "event",
    "code",
    "severity",
    "id",
    "serial",
    "pci",
    "model",
)
_SEARCHED_TAGS += ("job_id", "job_ids", "user", "namespace", "pod")
_COLUMNS = "id, record, resolution, acknowledgement"

Kind = Literal["alert", "fault", "notice", "job"]
"""An event is a `fault`, a `notice` such as a boot, or the start or stop of a `job`."""


class Entry(NamedTuple):
    """This is an event, or an alert's firing together with what became of it."""

    id: int
    record: Record
    resolution: Record | None
    acknowledgement: Acknowledgement | None


class Search(NamedTuple):
    """This chooses entries. An entry must match one item of each tuple that is not empty."""

    kinds: tuple[Kind, ...] = ("alert",)
    severity: str = "info"
    hosts: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()
    rules: tuple[str, ...] = ()
    codes: tuple[str, ...] = ()
    jobs: tuple[str, ...] = ()
    text: str = ""
    since_us: int = 0
    until_us: int | None = None
    """An entry must have begun or ended from `since_us` to `until_us`."""
    before_id: int = _LAST_ID
    limit: int = 100


def id_at(time_us: int) -> int:
    """Return the lowest id that an entry of this time can have."""
    return min(max(time_us, 0) // 1000 << _SERIAL_BITS, _LAST_ID - (1 << _SERIAL_BITS))


def growth_at(time_us: int) -> float:
    """Return the factor by which the stored weight of a fault at this time exceeds its own."""
    return float(2.0 ** min((time_us - _WEIGHTS_EPOCH_US) / HALF_LIFE_US, 990))


def add_event(db: Connection, event: Record, board: str, now_us: int) -> None:
    """Store an event, unless it is there already."""
    _insert(db, identity_of_event(event), event, board, now_us)


def identity_of_event(event: Record) -> str:
    """Return a digest by which a repeat of this event is recognised, whatever a relay has added."""
    tags = [event.tags.get(name) for name in ("host", "entity", "id", "event", "code")]
    facts = msgspec.json.encode((event.time_us, tags, event.values), order="sorted")
    # The time comes first, so that new entries are close together in the index.
    return f"@{event.time_us:x}{hashlib.blake2b(facts, digest_size=8).hexdigest()}"


def add_firing(db: Connection, alert: Record, board: str, now_us: int) -> None:
    """Store an alert's firing. If the alert is there already, it is now firing again."""
    if not _insert(db, identity := _identity(key_of(alert)), alert, board, now_us):
        db.execute(
            "UPDATE history SET record = ?, resolution = NULL, ended_us = NULL, is_concluded = 0 "
            "WHERE identity = ?",
            (jsonl.encode(alert), identity),
        )


def add_resolution(db: Connection, resolution: Record, is_concluded: bool) -> None:
    """Store the end of an alert whose firing is stored."""
    # The alert that has superseded this one stands for the same fault.
    counts = resolution.values.get("reason") != "superseded"
    if not counts:
        _pass_on_full_weight(db, _identity(key_of(resolution)))
    db.execute(
        "UPDATE history SET resolution = ?1, ended_us = ?2, is_concluded = ?3, "
        "weight = weight * ?4, host_weight = host_weight * ?4 WHERE identity = ?5",
        (
            *(jsonl.encode(resolution), resolution.time_us, is_concluded, counts),
            _identity(key_of(resolution)),
        ),
    )


def acknowledge(db: Connection, key: AlertKey, acknowledgement: Acknowledgement) -> None:
    """Store who is dealing with an alert."""
    db.execute(
        "UPDATE history SET acknowledgement = ? WHERE identity = ?",
        (msgspec.json.encode(acknowledgement), _identity(key)),
    )


def has_event(db: Connection, identity: str) -> bool:
    """Return whether the event with this identity is stored."""
    return bool(db.execute("SELECT 1 FROM history WHERE identity = ?", (identity,)).fetchall())


def is_concluded(db: Connection, key: AlertKey) -> bool | None:
    """Return whether the server has ended this alert by itself, or None if it has not ended."""
    rows = db.execute(
        "SELECT is_concluded FROM history WHERE identity = ? AND ended_us IS NOT NULL",
        (_identity(key),),
    ).fetchall()
    return bool(rows[0][0]) if rows else None


def firing(db: Connection) -> list[Entry]:
    """Return the alerts that have not ended, the oldest first."""
    query = f"SELECT {_COLUMNS} FROM history WHERE is_alert AND ended_us IS NULL ORDER BY id"
    return list(map(entry_of, db.execute(query)))


def alert(db: Connection, key: AlertKey) -> Entry | None:
    """Return the alert with this host and id, if it is stored."""
    query = f"SELECT {_COLUMNS} FROM history WHERE identity = ?"
    return next(map(entry_of, db.execute(query, (_identity(key),)).fetchall()), None)


def find(db: Connection, search: Search) -> list[Entry]:
    """Return the entries that match, the latest first.

    If no entry has the text's words, those with words that begin with them are returned.
    """
    found = _find(db, search, _match(search, suffix=""))
    return found or (_find(db, search, _match(search, suffix="*")) if search.text else [])


def prune(db: Connection, before_us: int, most_rows: int) -> int:
    """Delete some entries that both ended and were stored before this time. Return how many."""
    return db.execute(
        "DELETE FROM history WHERE id IN (SELECT id FROM history WHERE id < ?1 AND stored_us < ?2 "
        "AND (NOT is_alert OR ended_us < ?2) LIMIT ?3)",
        (id_at(before_us), before_us, most_rows),
    ).rowcount


def entry_of(row: tuple[Any, ...]) -> Entry:
    """Decode a row of an entry's id, record, resolution and acknowledgement."""
    number, record, resolution, acknowledgement = row
    return Entry(
        number,
        jsonl.decode(record),
        resolution and jsonl.decode(resolution),
        acknowledgement and msgspec.json.decode(acknowledgement, type=Acknowledgement),
    )


def _find(db: Connection, search: Search, match: str) -> list[Entry]:
    first, until_us = id_at(search.since_us), search.until_us
    end = min(search.before_id, _LAST_ID if until_us is None else id_at(until_us + 1000))
    rows = db.execute(
        f"SELECT {_COLUMNS} FROM history WHERE id IN (SELECT rowid FROM search "
        "WHERE search MATCH ? AND rowid >= ? AND rowid < ? ORDER BY rowid DESC LIMIT ?) "
        "ORDER BY id DESC",
        (match, first, end, search.limit),
    ).fetchall()
    if search.since_us and len(rows) < search.limit and "alert" in search.kinds:
        # These are the alerts that began before the period, and ended in it.
        ended = db.execute(
            "SELECT id FROM history INDEXED BY alerts_by_end "
            "WHERE is_alert AND ended_us BETWEEN ? AND ? AND id < ?",
            (search.since_us, _LAST_ID if until_us is None else until_us, min(first, end)),
        )
        if ids := [number for (number,) in ended]:
            rows += db.execute(
                f"SELECT {_COLUMNS} FROM history WHERE id IN (SELECT rowid FROM search "
                "WHERE search MATCH ? AND rowid BETWEEN ? AND ? "
                "AND +rowid IN (SELECT value FROM json_each(?)) ORDER BY rowid DESC LIMIT ?) "
                "ORDER BY id DESC",
                (match, min(ids), max(ids), str(ids), search.limit - len(rows)),
            )
    return list(map(entry_of, rows))


def _match(search: Search, suffix: str) -> str:
    """Return the full-text query for a search. Each word is quoted, so none acts as an operator."""
    severities = SEVERITIES[SEVERITIES.index(search.severity) :]
    choices: dict[str, Iterable[str]] = {
        "kind": search.kinds,
        "severity": severities if len(severities) < len(SEVERITIES) else (),
        "host": search.hosts,
        "gpu": [form for name in search.gpus for form in (name, normal_form(name)) if form],
        "rule": search.rules,
        "code": search.codes,
        "job": search.jobs,
    }
    terms = [
        f"({' OR '.join(_facet(name, value) for value in values)})"
        for name, values in choices.items()
        if values
    ]
    phrases = (" ".join(re.findall(r"[^\W_]+", word)) for word in search.text.split())
    terms += [f'words : "{each}"{suffix}' for each in phrases if each][:_MOST_SEARCH_WORDS]
    return " AND ".join(terms)


def _insert(db: Connection, identity: str, record: Record, board: str, now_us: int) -> bool:
    """Store a record, and return False if one with its identity is there already."""
    # A node whose clock is far ahead must not stay at the top of the history, or of the ranking.
    first = id_at(time_us := min(record.time_us, now_us))
    [(last,)] = db.execute(
        "SELECT max(id) FROM history WHERE id BETWEEN ? AND ?",
        (first, first + (1 << _SERIAL_BITS) - 1),
    )
    is_alert, tags = record.kind == "alert", record.tags
    is_fault = is_alert and is_fault_of_node(record) and tags["entity"] != "component"
    weight = _WEIGHT_OF_RANK[record.rank] if is_fault and tags["rule"] != HOST_SILENT else 0.0
    weight *= growth_at(time_us)
    has_same_cause = weight and _same_cause_nearby(db, record, id_at(time_us), is_in_full=True)
    host_weight = weight * _SHARE_FOR_SAME_CAUSE if has_same_cause else weight
    return bool(
        db.execute(
            "INSERT OR IGNORE INTO history (id, identity, is_alert, host, board, weight, "
            "host_weight, stored_us, record, words, facets) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (
                *(first if last is None else last + 1, identity, is_alert, tags["host"], board),
                *(weight, host_weight, now_us, jsonl.encode(record)),
                *(_words(record, board), _facets(record, board)),
            ),
        ).rowcount
    )


def _same_cause_nearby(db: Connection, alert: Record, near_id: int, is_in_full: bool) -> int | None:
    """Return the id of a fault with the alert's host and cause, within a minute of `near_id`.

    `is_in_full` chooses between the faults that score in full for their host, and the others.
    """
    span = id_at(_SAME_CAUSE_US)
    rows = db.execute(
        "SELECT id, record FROM history INDEXED BY faults_by_host WHERE weight > 0 "
        "AND host = ? AND id BETWEEN ? AND ? AND (host_weight = weight) = ? LIMIT ?",
        (
            *(alert.tags["host"], near_id - span, min(near_id + span, _LAST_ID)),
            *(is_in_full, _MOST_FAULTS_COMPARED),
        ),
    ).fetchall()
    alike = (found for found, data in rows if cause_of(jsonl.decode(data)) == cause_of(alert))
    return next(alike, None)


def _pass_on_full_weight(db: Connection, identity: str) -> None:
    """Let another fault of the same cause score in full for the host, in place of this one."""
    row = db.execute(
        "SELECT id, record FROM history WHERE identity = ? AND weight > 0 AND host_weight = weight",
        (identity,),
    ).fetchone()
    if row and (heir := _same_cause_nearby(db, jsonl.decode(row[1]), row[0], is_in_full=False)):
        db.execute("UPDATE history SET host_weight = weight WHERE id = ?", (heir,))


def _words(record: Record, board: str) -> str:
    """Return the text in which a search looks for words."""
    values = (record.values.get(name) for name in ("message", "detail", "process", "alert_id"))
    texts = [*map(record.tags.get, _SEARCHED_TAGS), board, *hosts_of(record), *values]
    return " ".join(dict.fromkeys(str(text) for text in texts if text))


def _facets(record: Record, board: str) -> str:
    """Return a token for each fact of the record by which it can be filtered."""
    tags = record.tags
    facts = [("kind", _kind_of(record)), ("severity", SEVERITIES[record.rank]), ("gpu", board)]
    facts += [("rule", tags.get("rule") or tags.get("event", "")), ("code", tags.get("code", ""))]
    facts += (("host", host) for host in hosts_of(record))
    facts += (("job", job) for job in (tags.get("job_id", ""), *tags.get("job_ids", "").split(",")))
    if tags["entity"] == "gpu" or "parent" in tags:
        names = [tags.get("parent") or tags["id"], tags.get("index", ""), tags.get("pci", "")]
    else:
        names = [gpu["id"] for gpu in missing_gpus(record)] if record.kind == "alert" else []
    facts += (("gpu", normal_form(name) or name) for name in names)
    return " ".join(_facet(name, value) for name, value in dict.fromkeys(facts) if value)


def _kind_of(record: Record) -> Kind:
    if record.kind == "alert":
        return "alert"
    if (name := record.tags.get("event")) in (JOB_START, JOB_STOP):
        return "job"
    return "notice" if name in CONTROL_EVENTS else "fault"


def _facet(name: str, value: str) -> str:
    """Return one token for a fact. It is a digest, since a name may be any text."""
    return "f" + hashlib.blake2b(f"{name}={value}".encode(), digest_size=7).hexdigest()


def _identity(key: AlertKey) -> str:
    host, alert_id = key
    return f"{len(alert_id)}:{alert_id}{host}"
