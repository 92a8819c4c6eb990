"""The state on disk: one SQLite file in the state folder. Every call here blocks."""

import fcntl
import logging
import os
import sqlite3
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gpustream.errors import GpustreamError
from gpustream.wording import counted

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
FAILURES = (sqlite3.Error, OSError)

# SQLite does not notice a flipped bit inside a value, so each has a checksum.
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE state (key TEXT PRIMARY KEY, crc INTEGER, data BLOB);
    CREATE TABLE spool (
        id INTEGER PRIMARY KEY, sink TEXT, kind TEXT, length INTEGER, crc INTEGER, data BLOB
    );
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""
_SETTINGS = """
    PRAGMA auto_vacuum = INCREMENTAL;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA secure_delete = OFF;
    PRAGMA cache_size = -512;
    PRAGMA wal_autocheckpoint = 256;
    PRAGMA journal_size_limit = 2097152;
"""


class Refused(GpustreamError):
    """The folder is not this agent's to use."""


class Row(NamedTuple):
    """Records that wait for a sink."""

    id: int
    sink: str
    kind: str
    length: int
    data: bytes


@dataclass
class Contents:
    state: dict[str, bytes] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)


@dataclass
class Changes:
    state: dict[str, bytes | None] = field(default_factory=dict)
    added: list[Row] = field(default_factory=list)
    removed: list[int] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.state or self.added or self.removed)


class Database:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "state.db"
        self._lock: int | None = None
        self._connection: sqlite3.Connection | None = None

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    def may_exist(self) -> bool:
        try:
            self.path.stat()
        except OSError as error:
            return not isinstance(error, FileNotFoundError | NotADirectoryError)
        return True

    def open(self) -> Contents:
        """Raises Refused, or one of FAILURES."""
        self._take_lock()
        try:
            return self._connect()
        except sqlite3.DatabaseError as error:
            if not _is_damage(error):
                raise
            self._set_aside(error)
            return self._connect()

    def write(self, changes: Changes) -> None:
        """All of it or none."""
        assert self._connection
        state = changes.state.items()
        with self._connection as connection:
            connection.executemany("DELETE FROM spool WHERE id = ?", zip(changes.removed))
            connection.executemany(
                "REPLACE INTO spool VALUES (?, ?, ?, ?, ?, ?)",
                ((*row[:-1], zlib.crc32(row.data), row.data) for row in changes.added),
            )
            connection.executemany(
                "DELETE FROM state WHERE key = ?", ((key,) for key, data in state if data is None)
            )
            connection.executemany(
                "INSERT INTO state VALUES (?1, ?2, ?3) "
                "ON CONFLICT (key) DO UPDATE SET crc = ?2, data = ?3",
                ((key, zlib.crc32(data), data) for key, data in state if data is not None),
            )

    def sync(self) -> None:
        """What is written outlives the process. After this it outlives a power cut too."""
        assert self._connection
        self._connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def close(self) -> None:
        self._disconnect()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _take_lock(self) -> None:
        if self._lock is not None:
            return
        folder = self.path.parent
        folder.mkdir(mode=0o750, parents=True, exist_ok=True)
        lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o640)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            raise Refused(
                f"another agent keeps its state in {folder}; "
                "stop that one, or give this pipeline its own `name` or `state_dir`"
            ) from None
        except OSError as error:  # some shared file systems have no locks
            logger.debug("%s cannot be locked: %s", folder, error)
        self._lock = lock

    def _connect(self) -> Contents:
        self._refuse_newer(self._version_in_header())
        # The folder's lock stands for SQLite's own, which need shared memory that NFS lacks.
        uri = f"{self.path.absolute().as_uri()}?vfs=unix-none"
        self._connection = connection = sqlite3.connect(uri, uri=True, check_same_thread=False)
        try:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE").fetchall()
            [(version,)] = connection.execute("PRAGMA user_version")
            self._refuse_newer(version)
            connection.executescript(_SETTINGS + ("" if version else _SCHEMA))
            return self._read(connection)
        except BaseException:
            self._disconnect()
            raise

    def _version_in_header(self) -> int:
        """Without SQLite, which may write to a file that it has only been asked to read."""
        try:
            with self.path.open("rb") as file:
                header = file.read(64)
        except FileNotFoundError:
            return 0
        return int.from_bytes(header[60:]) if header.startswith(b"SQLite format 3\0") else 0

    def _refuse_newer(self, version: int) -> None:
        if version > FORMAT_VERSION:
            raise Refused(
                f"{self.path} has format {version}, and this gpustream reads up to "
                f"{FORMAT_VERSION}; upgrade gpustream, or choose another `state_dir`"
            )

    def _read(self, connection: sqlite3.Connection) -> Contents:
        contents, damaged = Contents(), 0
        for key, crc, data in connection.execute("SELECT * FROM state").fetchall():
            if _is_sound(crc, data):
                contents.state[key] = data
            else:
                damaged += 1
        for *row, crc, data in connection.execute("SELECT * FROM spool ORDER BY id").fetchall():
            if _is_sound(crc, data):
                contents.rows.append(Row(*row, data))  # type: ignore[call-arg]
            else:
                damaged += 1
                self.write(Changes(removed=[row[0]]))
        if damaged:
            logger.error("%s: skipping %s", self.path, counted(damaged, "damaged item"))
        return contents

    def _set_aside(self, error: Exception) -> None:
        kept = self.path.with_suffix(".damaged")
        self.path.replace(kept)
        Path(f"{self.path}-wal").unlink(missing_ok=True)
        logger.error(
            "%s is damaged (%s); starting afresh, and keeping it as %s", self.path, error, kept.name
        )

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()


def _is_sound(crc: object, data: object) -> bool:
    return isinstance(data, bytes) and zlib.crc32(data) == crc


def _is_damage(error: sqlite3.DatabaseError) -> bool:
    # A plain "error" is a table or a column that is not as it was made.
    codes = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF in codes
