"""Keeps the pipeline's state in an SQLite file, as a table of keys and checksummed values.

The whole table is also held in memory. If the file is deleted or damaged while the agent runs, the
next write creates it again. Every call here blocks.
"""

import contextlib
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
"""These are the errors that a failing disk or database can raise."""
# SQLite's error message about a damaged schema quotes that schema, so it may not be UTF-8.
_DAMAGE = (sqlite3.DatabaseError, UnicodeDecodeError)
# Damage can remove rows without any error, so the number of rows is kept under this key.
_ROW_COUNT_KEY = "rows"

# SQLite does not notice a flipped bit inside a value, so each row has a checksum.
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
    """This agent may not use the state folder: it is in use, too new, or another pipeline's."""


class Database:
    """This is a state folder's state.db, or its backup.db.

    Opening state.db locks the folder. The backup takes no lock, and relies on that one.
    """

    def __init__(self, folder: Path, is_backup: bool = False) -> None:
        self.path = folder / ("backup.db" if is_backup else "state.db")
        self.damage: str | None = None
        """This says what was wrong with the file when it was opened, such as "was empty"."""
        self._is_backup = is_backup
        self._lock: int | None = None
        self._connection: sqlite3.Connection | None = None
        self.is_open = False
        self._held: dict[str, bytes | None] = {}
        """This mirrors the file's contents, so that a lost or damaged file can be written again."""
        self._must_rewrite = False
        """If this is true, the next write replaces the file's contents with all of `_held`."""
        self._inode: int | None = None

    def may_exist(self) -> bool:
        """Return whether the file exists, or might exist in a folder that cannot be read."""
        try:
            self.path.stat()
        except OSError as error:
            return not isinstance(error, FileNotFoundError | NotADirectoryError)
        return True

    def open(self) -> tuple[dict[str, bytes], bool]:
        """Lock the folder, and return the saved state and whether it is whole.

        A damaged file is moved aside and replaced. This raises StateRefused, or one of `FAILURES`.
        """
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
            self._move_damaged_file(error)
            self.damage = "was damaged"
            state, is_whole = self._connect()
        if not is_whole:
            self.damage = self.damage or ("was damaged" if self._held else None)
            self.reset_to(state)
        return state, is_whole

    def read_only(self) -> dict[str, bytes]:
        """Return the intact keys and values, without opening the database or changing any file.

        This is for looking at another pipeline's state. It raises StateRefused if an agent is using
        the folder or the format is too new, and one of `FAILURES` if the disk fails.
        """
        import shutil  # These two are rarely needed, and would add to every agent's memory.
        import tempfile

        with contextlib.ExitStack() as stack:
            with contextlib.suppress(FileNotFoundError):
                lock = stack.enter_context(self.path.with_name("lock").open("rb"))
                _lock_folder(lock.fileno(), self.path.parent, fcntl.LOCK_SH)
            # SQLite is given a copy, because it may create, checkpoint or delete the write-ahead
            # log of a database that it only reads.
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory())) / self.path.name
            for suffix in ("", "-wal"):
                with contextlib.suppress(FileNotFoundError):
                    shutil.copyfile(f"{self.path}{suffix}", f"{copy}{suffix}")
            connection = stack.enter_context(contextlib.closing(sqlite3.connect(copy)))
            try:
                [(version,)] = connection.execute("PRAGMA user_version")
                self._refuse_newer(version)
                state, _ = _read_rows(connection)
            except _DAMAGE as error:
                if not _is_damage(error):
                    raise
                return {}
        state.pop(_ROW_COUNT_KEY, None)
        return state

    def reset_to(self, state: Mapping[str, bytes]) -> None:
        """Make the next write replace the file's whole contents with `state`."""
        self._held, self._must_rewrite = dict(state), True

    def copy_from(self, other: "Database") -> None:
        """Write the changes that make this database hold the same as `other`."""
        keys = (self._held.keys() | other._held.keys()) - {_ROW_COUNT_KEY}
        self.write({k: other._held.get(k) for k in keys if other._held.get(k) != self._held.get(k)})
        self._held = dict(other._held)  # The two databases then share the values' memory.

    def write(self, changes: Mapping[str, bytes | None]) -> None:
        """Write all the changes in one transaction. A value of None deletes its key."""
        if self._inode != _inode(self.path):
            self._reopen_lost_file()
        keys = self._held.keys() | changes.keys() | {_ROW_COUNT_KEY}
        count = b"%d" % (len(keys) - sum(data is None for data in changes.values()))
        if count != self._held.get(_ROW_COUNT_KEY):
            changes = {**changes, _ROW_COUNT_KEY: count}
        try:
            self._write(changes)
        except _DAMAGE as error:
            if not _is_damage(error):
                raise
            self._disconnect()
            self._move_damaged_file(error)
            self._must_rewrite = True
            self._write(changes)
        self._must_rewrite = False
        for key, data in changes.items():
            self._held[key] = data
            if data is None:
                del self._held[key]

    def _reopen_lost_file(self) -> None:
        """Prepare to write a new file, because the open file was deleted, emptied or replaced."""
        if self._connection:
            logger.error("%s has gone; writing it again", self.path)
        self._disconnect()
        if self._lock is not None:
            os.close(self._lock)
        self._lock, self._must_rewrite = None, True
        try:
            self._take_lock()
        except StateRefused as error:
            raise OSError(str(error)) from None

    def _write(self, changes: Mapping[str, bytes | None]) -> None:
        if not self._connection:
            self._connect()
        assert self._connection
        with self._connection as connection:
            if self._must_rewrite:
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
        """Make the writes so far survive a power cut. Without this, they survive only a kill."""
        assert self._connection
        self._connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def shrink(self) -> None:
        """Empty the write-ahead log, to give its space back to the disk."""
        if self._connection:
            self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def close(self) -> None:
        """Close the file, and release the folder's lock."""
        self._disconnect()
        self.is_open = False
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _take_lock(self) -> None:
        """Create the folder if necessary and lock it, or raise StateRefused if it is in use."""
        if self._lock is not None or self._is_backup:
            return
        folder = self.path.parent
        folder.mkdir(mode=0o750, parents=True, exist_ok=True)
        lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o640)
        try:
            _lock_folder(lock, folder, fcntl.LOCK_EX)
        except StateRefused:
            os.close(lock)
            raise
        self._lock = lock

    def _connect(self) -> tuple[dict[str, bytes], bool]:
        """Connect to the file, creating it if necessary, and return what `_read` finds in it."""
        self._refuse_newer(self._version_in_header())
        # The folder's lock replaces SQLite's own locks, which need shared memory that NFS lacks.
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
        """Return the format version in the file's header, or 0 if there is no SQLite header.

        The header is read directly, because SQLite might write to a file that is too new to touch.
        """
        try:
            with self.path.open("rb") as file:
                header = file.read(64)
        except FileNotFoundError:
            return 0
        if not header.startswith(b"SQLite format 3\0"):
            return 0
        if not set(header[18:20]) <= {1, 2}:
            raise sqlite3.DatabaseError("its header says that it cannot be written to")
        return int.from_bytes(header[60:], signed=True)

    def _refuse_newer(self, version: int) -> None:
        """Raise StateRefused for a newer format, or DatabaseError for a corrupted version."""
        flipped = version ^ FORMAT_VERSION
        if version < 0 or (flipped >= 256 and flipped.bit_count() == 1):
            raise sqlite3.DatabaseError("a bit of its version is flipped")
        if version > FORMAT_VERSION:
            raise StateRefused(
                f"{self.path} has format {version}, and this gpustream reads up to "
                f"{FORMAT_VERSION}; upgrade gpustream, or choose another `state_dir`"
            )

    def _read(self, connection: sqlite3.Connection) -> tuple[dict[str, bytes], bool]:
        """Return the intact keys and values, and whether no row is damaged or missing."""
        state, rows = _read_rows(connection)
        if damaged := rows - len(state):
            logger.error("%s: skipping %s", self.path, counted(damaged, "damaged item"))
        if not self.is_open:
            self._held, self.is_open = dict(state), True
        return state, state.pop(_ROW_COUNT_KEY, None) == b"%d" % rows and not damaged

    def _move_damaged_file(self, error: Exception) -> None:
        """Rename a damaged file to `*.damaged`, so that a new file can take its place."""
        kept = self.path.with_suffix(".damaged")
        self.path.replace(kept)
        Path(f"{self.path}-wal").unlink(missing_ok=True)
        logger.error("%s is damaged (%s); keeping it as %s", self.path, error, kept.name)

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()


def _lock_folder(descriptor: int, folder: Path, mode: int) -> None:
    """Lock a state folder's open lock file, or raise StateRefused if another agent holds it."""
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StateRefused(
            f"another agent keeps its state in {folder}; "
            "stop that one, or give this pipeline its own `name` or `state_dir`"
        ) from None
    except OSError as error:  # Some shared file systems have no locks.
        logger.debug("%s cannot be locked: %s", folder, error)


def _read_rows(connection: sqlite3.Connection) -> tuple[dict[str, bytes], int]:
    """Return the intact keys with their values, and the number of rows, intact or not."""
    connection.text_factory = lambda text: text.decode(errors="replace")
    rows = connection.execute("SELECT key, crc, data FROM state").fetchall()
    return {key: data for key, crc, data in rows if _is_intact(key, crc, data)}, len(rows)


def _inode(path: Path) -> int | None:
    """Return a file's inode number, or None if the file is missing or empty."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino if status.st_size else None


def _crc(key: str, data: bytes) -> int:
    """Return the checksum of a row, which covers both its key and its value."""
    return zlib.crc32(data, zlib.crc32(key.encode()))


def _is_intact(key: object, crc: object, data: object) -> bool:
    """Return whether a row has the right types and matches its checksum."""
    return isinstance(key, str) and isinstance(data, bytes) and _crc(key, data) == crc


def _is_damage(error: Exception) -> bool:
    """Return whether an SQLite error means a corrupt file, as opposed to a failing disk."""
    # For these fixed statements, SQLITE_ERROR can only mean that the schema has been damaged.
    codes = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF in codes
