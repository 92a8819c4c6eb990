"""Stores the hosts, which GPU sat in which slot when, the silences, and the server's settings."""

from operator import attrgetter
from sqlite3 import Connection
from typing import NamedTuple

import msgspec

from gpustream.alerts.silences import Silence
from gpustream.server.hosts import Gpu, Host, Sender, board_of, slot_of

IDENTITY_TAGS = ("host", "entity", "id", "index", "vendor", "model", "pci", "serial", "simulated")
"""These tags of a GPU are stored."""


class _SavedSender(NamedTuple):
    """These are the first attributes of a `Sender`. Their order is stored."""

    origin: str
    is_agent: bool
    interval: float
    channel: str
    version: str
    gpus: int
    pages: bool
    is_stopped: bool
    is_silent: bool


_saved_attributes = attrgetter(*_SavedSender._fields)


class SavedHost(msgspec.Struct, frozen=True):
    """This is the part of a `Host` that outlasts the server. Its attribute names are stored."""

    is_node: bool
    is_simulated: bool
    tags: dict[str, str]
    senders: list[_SavedSender]

    @classmethod
    def of(cls, host: Host) -> "SavedHost":
        """Return what is to be stored of a host now."""
        senders = [_SavedSender._make(_saved_attributes(each)) for each in host.senders.values()]
        return cls(host.is_node, host.is_simulated, host.tags, senders)


class Stay(NamedTuple):
    """This is one GPU's time in one slot."""

    tags: dict[str, str]
    since_us: int
    until_us: int | None


def setting(db: Connection, name: str) -> bytes | None:
    """Return a stored setting, or None."""
    rows = db.execute("SELECT value FROM settings WHERE name = ?", (name,)).fetchall()
    return bytes(rows[0][0]) if rows else None


def save_setting(db: Connection, name: str, value: bytes) -> None:
    """Store a setting."""
    db.execute("REPLACE INTO settings VALUES (?, ?)", (name, value))


def hosts(db: Connection) -> dict[str, Host]:
    """Return the stored hosts, each with the GPUs that it was last seen to have."""
    found, decode = {}, msgspec.json.Decoder(SavedHost).decode
    for name, last_seen_us, state in db.execute("SELECT * FROM hosts"):
        saved = decode(state)
        senders = {each.origin: Sender(*each) for each in saved.senders}
        found[name] = Host(
            name, saved.is_node, saved.is_simulated, last_seen_us, saved.tags, senders
        )
    query = "SELECT host, gpu_id, tags, origin FROM slots WHERE until_us IS NULL"
    for name, gpu_id, tags, origin in db.execute(query):
        if name in found:
            found[name].gpus[gpu_id] = Gpu(msgspec.json.decode(tags), origin)
    return found


def save_host(db: Connection, name: str, last_seen_us: int, saved: SavedHost) -> None:
    """Store a host."""
    state = msgspec.json.encode(saved)
    db.execute("REPLACE INTO hosts VALUES (?, ?, ?)", (name, last_seen_us, state))


def save_last_seen(db: Connection, times_and_hosts: list[tuple[int, str]]) -> None:
    """Store when these hosts were last heard from."""
    db.executemany("UPDATE hosts SET last_seen_us = ? WHERE name = ?", times_and_hosts)


def delete_host(db: Connection, name: str, time_us: int) -> None:
    """Delete a host, whose GPUs leave their slots at this time. Its history stays."""
    db.execute("DELETE FROM hosts WHERE name = ?", (name,))
    db.execute("UPDATE slots SET until_us = ? WHERE host = ? AND until_us IS NULL", (time_us, name))


def begin_stay(db: Connection, tags: dict[str, str], origin: str, time_us: int) -> None:
    """Store that a GPU is in a slot. If it was there already, only its tags are updated."""
    host, gpu_id, slot = tags["host"], tags["id"], slot_of(tags)
    data = msgspec.json.encode({tag: tags[tag] for tag in IDENTITY_TAGS if tag in tags})
    if not db.execute(
        "UPDATE slots SET tags = ?, board = ?, origin = ? "
        "WHERE host = ? AND gpu_id = ? AND slot = ? AND until_us IS NULL",
        (data, board_of(tags), origin, host, gpu_id, slot),
    ).rowcount:
        end_stay(db, host, gpu_id, time_us)
        db.execute(
            "INSERT INTO slots VALUES (?, ?, ?, ?, ?, ?, ?, NULL)",
            (host, gpu_id, board_of(tags), slot, data, origin, time_us),
        )


def end_stay(db: Connection, host: str, gpu_id: str, time_us: int) -> None:
    """Store that a GPU has left a host."""
    db.execute(
        "UPDATE slots SET until_us = ? WHERE host = ? AND gpu_id = ? AND until_us IS NULL",
        (time_us, host, gpu_id),
    )


def stays_of_board(db: Connection, board: str) -> list[Stay]:
    """Return the slots that a GPU has been in, the latest first."""
    rows = db.execute(
        "SELECT tags, since_us, until_us FROM slots WHERE board = ? ORDER BY since_us DESC",
        (board,),
    )
    return [Stay(msgspec.json.decode(tags), *times) for tags, *times in rows]


def board_last_seen_as(db: Connection, host: str, gpu_id: str) -> str:
    """Return the board that last had this id in this host, or else nothing."""
    query = "SELECT board FROM slots WHERE host = ? AND gpu_id = ? ORDER BY since_us DESC LIMIT 1"
    return next((board for (board,) in db.execute(query, (host, gpu_id)).fetchall()), "")


def silences(db: Connection) -> list[Silence]:
    """Return the silences that have not ended."""
    rows = db.execute("SELECT silence FROM silences WHERE ended_us IS NULL")
    return [msgspec.json.decode(data, type=Silence) for (data,) in rows]


def ended_silences(db: Connection, limit: int) -> list[tuple[Silence, int]]:
    """Return the silences that ended last, each with the time at which it did."""
    rows = db.execute(
        "SELECT silence, ended_us FROM silences WHERE ended_us IS NOT NULL "
        "ORDER BY ended_us DESC LIMIT ?",
        (limit,),
    )
    return [(msgspec.json.decode(data, type=Silence), ended_us) for data, ended_us in rows]


def save_silence(db: Connection, silence: Silence, ended_us: int | None) -> None:
    """Store a silence, with the time of its end if it is over."""
    data = msgspec.json.encode(silence)
    db.execute(
        "REPLACE INTO silences VALUES (?, ?, ?, ?)", (silence.node, silence.id, data, ended_us)
    )


def prune(db: Connection, before_us: int) -> None:
    """Delete the stays and the silences that ended before this time."""
    db.execute("DELETE FROM slots WHERE until_us < ?", (before_us,))
    db.execute("DELETE FROM silences WHERE ended_us < ?", (before_us,))
