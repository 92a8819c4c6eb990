"""Stores what each sink has been sent, and the records that are on their way to the sinks."""

from collections.abc import Collection
from sqlite3 import Connection
from typing import NamedTuple

from gpustream.formats import jsonl
from gpustream.records import Record
from gpustream.server.hosts import AlertKey
from gpustream.server.store import history
from gpustream.server.store.history import Entry


class Outgoing(NamedTuple):
    """This is one record in the outbox."""

    number: int
    sink: str
    record: Record


class SavedOutlet(NamedTuple):
    """This is what is stored for one sink."""

    sent: dict[AlertKey, str]
    """This gives the page that each alert was sent in. That is empty if it was sent as itself."""
    waiting: list[Entry]
    pages: dict[str, Record]


def outlets(db: Connection) -> dict[str, SavedOutlet]:
    """Return what is stored for each sink, by its name."""
    saved: dict[str, SavedOutlet] = {}
    for sink, host, alert_id, page_id in db.execute("SELECT * FROM sent_alerts").fetchall():
        outlet = saved.setdefault(sink, SavedOutlet({}, [], {}))
        if page_id is not None:
            outlet.sent[host, alert_id] = page_id
        elif entry := history.alert(db, (host, alert_id)):
            outlet.waiting.append(entry)
    for sink, page_id, record in db.execute("SELECT * FROM pages"):
        saved.setdefault(sink, SavedOutlet({}, [], {})).pages[page_id] = jsonl.decode(record)
    return saved


def note_alerts(db: Connection, sink: str, keys: Collection[AlertKey], page_id: str | None) -> None:
    """Store that a sink has been sent these alerts, or with no `page_id`, that they are waiting."""
    rows = ((sink, *key, page_id) for key in keys)
    db.executemany("REPLACE INTO sent_alerts VALUES (?, ?, ?, ?)", rows)


def forget_alert(db: Connection, sink: str, key: AlertKey) -> None:
    """Store that a sink has nothing more to learn about an alert."""
    db.execute("DELETE FROM sent_alerts WHERE sink = ? AND host = ? AND alert_id = ?", (sink, *key))


def add_page(db: Connection, sink: str, page: Record) -> None:
    """Store a page that stands for several alerts."""
    row = sink, page.values["alert_id"], jsonl.encode(page)
    db.execute("REPLACE INTO pages VALUES (?, ?, ?)", row)


def forget_page(db: Connection, sink: str, page_id: str) -> None:
    """Delete a page whose alerts have all ended."""
    db.execute("DELETE FROM pages WHERE sink = ? AND page_id = ?", (sink, page_id))


def forget_sink(db: Connection, sink: str) -> None:
    """Delete what is known of a sink that has left the pipeline."""
    db.execute("DELETE FROM sent_alerts WHERE sink = ?", (sink,))
    db.execute("DELETE FROM pages WHERE sink = ?", (sink,))


def outbox(db: Connection) -> list[Outgoing]:
    """Return the records in the outbox, in order."""
    rows = db.execute("SELECT * FROM outbox ORDER BY number")
    return [Outgoing(number, sink, jsonl.decode(record)) for number, sink, record in rows]


def add_outgoing(db: Connection, outgoing: Outgoing) -> None:
    """Put a record in the outbox."""
    row = outgoing.number, outgoing.sink, jsonl.encode(outgoing.record)
    db.execute("REPLACE INTO outbox VALUES (?, ?, ?)", row)


def trim_outbox(db: Connection, last_number: int) -> None:
    """Delete the outbox's records up to this one, since the sinks' queues have saved them."""
    db.execute("DELETE FROM outbox WHERE number <= ?", (last_number,))
