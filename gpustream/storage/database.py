"""Keeps the state in an SQLite file of the state folder. Every call here blocks."""

import fcntl
import logging
import os
import sqlite3
import zlib
from collections.abc import Mapping
from pathlib import Path

from gpustream.errors import GpustreamError
from gpustream.wording import counted

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
FAILURES = (sqlite3.Error, OSError)
# SQLite's complaint about a damaged schema quotes it, and may not be UTF-8.
_DAMAGE = (sqlite3.DatabaseError, UnicodeDecodeError)
# Rows can vanish with no error.
_COUNT = "rows"

# SQLite does not notice a flipped bit inside a value, so each has a checksum.
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE state (key TEXT PRIMARY KEY, crc INTEGER, data BLOB);
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""
_SETTINGS = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA secure_delete = OFF;
    PRAGMA cache_size = -512;
    PRAGMA wal_autocheckpoint = 256;
    PRAGMA journal_size_limit = 2097152;
"""


class StateRefused(GpustreamError):
    """The folder is not this agent's to use."""


class Database:
    def __init__(self, folder: Path, is_backup: bool = False) -> None:
        """The backup relies on the lock that the main database holds on their folder."""
        self.path = folder / ("backup.db" if is_backup else "state.db")
        self.damage: str | None = None
        """What was wrong with the file when it was opened, such as "was empty"."""
        self._is_backup = is_backup
        self._lock: int | None = None
        self._connection: sqlite3.Connection | None = None
        self.is_open = False
        self._held: dict[str, bytes | None] = {}
        """All that is in the file, with which to fill a new one if it turns out to be damaged."""
        self._is_blank = False
        self._inode: int | None = None

    def may_exist(self) -> bool:
        try:
            self.path.stat()
        except OSError as error:
            return not isinstance(error, FileNotFoundError | NotADirectoryError)
        return True

    def open(self) -> tuple[dict[str, bytes], bool]:
        """The state, and whether it is whole. Raises Refused, or one of FAILURES."""
        was_used = self.path.with_name("lock").exists()
        self._take_lock()
        self.damage = None
        if was_used and _inode(self.path) is None:
            self.damage = "was empty" if self.path.exists() else "was missing"
        try:
            state, is_whole = self._connect()
        except _DAMAGE as error:
            if not _is_damage(error):
                raise
            self._set_aside(error)
            self.damage = "was damaged"
            state, is_whole = self._connect()
        if not is_whole:
            self.damage = self.damage or ("was damaged" if self._held else None)
            self.reset_to(state)
        return state, is_whole

    def reset_to(self, state: Mapping[str, bytes]) -> None:
        """Have the next write replace all that is in the file by this."""
        self._held, self._is_blank = dict(state), True

    def copy_from(self, other: "Database") -> None:
        """Write what it takes to hold the same as `other`."""
        keys = (self._held.keys() | other._held.keys()) - {_COUNT}
        self.write({k: other._held.get(k) for k in keys if other._held.get(k) != self._held.get(k)})
        self._held = dict(other._held)  # so that the two share their bytes

    def write(self, changes: Mapping[str, bytes | None]) -> None:
        """All of them or none. None removes a key."""
        if self._inode != _inode(self.path):
            self._start_again()
        keys = self._held.keys() | changes.keys() | {_COUNT}
        count = b"%d" % (len(keys) - sum(data is None for data in changes.values()))
        if count != self._held.get(_COUNT):
            changes = {**changes, _COUNT: count}
        try:
            self._write(changes)
        except _DAMAGE as error:
            if not _is_damage(error):
                raise
            self._disconnect()
            self._set_aside(error)
            self._is_blank = True
            self._write(changes)
        self._is_blank = False
        for key, data in changes.items():
            self._held[key] = data
            if data is None:
                del self._held[key]

    def _start_again(self) -> None:
        """The file has been deleted, emptied or replaced, so writes to it would be lost."""
        if self._connection:
            logger.error("%s has gone; writing it again", self.path)
        self._disconnect()
        if self._lock is not None:
            os.close(self._lock)
        self._lock, self._is_blank = None, True
        try:
            self._take_lock()
        except StateRefused as error:
            raise OSError(str(error)) from None

    def _write(self, changes: Mapping[str, bytes | None]) -> None:
        if not self._connection:
            self._connect()
        assert self._connection
        with self._connection as connection:
            if self._is_blank:
                connection.execute("DELETE FROM state")
                changes = {**self._held, **changes}
            gone = [(key,) for key, data in changes.items() if data is None]
            connection.executemany("DELETE FROM state WHERE key = ?", gone)
            connection.executemany(
                "INSERT INTO state VALUES (?1, ?2, ?3) "
                "ON CONFLICT (key) DO UPDATE SET crc = ?2, data = ?3",
                ((key, _crc(key, data), data) for key, data in changes.items() if data is not None),
            )

    def sync(self) -> None:
        """What is written outlives the process. After this it outlives a power cut too."""
        assert self._connection
        self._connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def shrink(self) -> None:
        """Give the space of the write-ahead log back to the disk."""
        if self._connection:
            self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def close(self) -> None:
        self._disconnect()
        self.is_open = False
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _take_lock(self) -> None:
        if self._lock is not None or self._is_backup:
            return
        folder = self.path.parent
        folder.mkdir(mode=0o750, parents=True, exist_ok=True)
        lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o640)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            raise StateRefused(
                f"another agent keeps its state in {folder}; "
                "stop that one, or give this pipeline its own `name` or `state_dir`"
            ) from None
        except OSError as error:  # some shared file systems have no locks
            logger.debug("%s cannot be locked: %s", folder, error)
        self._lock = lock

    def _connect(self) -> tuple[dict[str, bytes], bool]:
        self._refuse_newer(self._version_in_header())
        # The folder's lock stands for SQLite's own, which need shared memory that NFS lacks.
        uri = f"{self.path.absolute().as_uri()}?vfs=unix-none"
        self._connection = connection = sqlite3.connect(uri, uri=True, check_same_thread=False)
        try:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE").fetchall()
            [(version,)] = connection.execute("PRAGMA user_version")
            self._refuse_newer(version)
            connection.executescript(_SETTINGS + ("" if version else _SCHEMA))
            self._inode = _inode(self.path)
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
        if header.startswith(b"SQLite format 3\0") and not set(header[18:20]) <= {1, 2}:
            raise sqlite3.DatabaseError("its header says that it cannot be written to")
        return (
            int.from_bytes(header[60:], signed=True)
            if header.startswith(b"SQLite format 3\0")
            else 0
        )

    def _refuse_newer(self, version: int) -> None:
        flipped = version ^ FORMAT_VERSION
        if version < 0 or (flipped >= 256 and flipped.bit_count() == 1):
            raise sqlite3.DatabaseError("a bit of its version is flipped")
        if version > FORMAT_VERSION:
            raise StateRefused(
                f"{self.path} has format {version}, and this gpustream reads up to "
                f"{FORMAT_VERSION}; upgrade gpustream, or choose another `state_dir`"
            )

    def _read(self, connection: sqlite3.Connection) -> tuple[dict[str, bytes], bool]:
        connection.text_factory = lambda text: text.decode(errors="replace")
        rows = connection.execute("SELECT key, crc, data FROM state").fetchall()
        state = {key: data for key, crc, data in rows if _is_sound(key, crc, data)}
        if damaged := len(rows) - len(state):
            logger.error("%s: skipping %s", self.path, counted(damaged, "damaged item"))
        if not self.is_open:
            self._held, self.is_open = dict(state), True
        return state, state.pop(_COUNT, None) == b"%d" % len(rows) and not damaged

    def _set_aside(self, error: Exception) -> None:
        kept = self.path.with_suffix(".damaged")
        self.path.replace(kept)
        Path(f"{self.path}-wal").unlink(missing_ok=True)
        logger.error("%s is damaged (%s); keeping it as %s", self.path, error, kept.name)

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()


def _inode(path: Path) -> int | None:
    """Return None if the file is missing or empty."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino if status.st_size else None


def _crc(key: str, data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(key.encode()))


def _is_sound(key: object, crc: object, data: object) -> bool:
    return isinstance(key, str) and isinstance(data, bytes) and _crc(key, data) == crc


def _is_damage(error: Exception) -> bool:
    # A plain "error" is a table or a column that is not as it was made.
    codes = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF in codes
