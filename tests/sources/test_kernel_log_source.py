import errno
import gzip
import os
import shutil
import socket
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest

from gpustream import GpustreamError, node
from gpustream.health.twins import Twins
from gpustream.sources.base import SourceContext
from gpustream.sources.kernel_log import kmsg, tail
from gpustream.sources.kernel_log.source import KernelLogOptions, KernelLogSource
from gpustream.watch.pool import open_pool
from tests.support.logs import UUID, append, xid
from tests.support.waiting import PATIENCE

KNOWN = {"entity": "gpu", "id": "GPU-known", "index": "4", "pci": "0000:1a:00.0", "serial": "7"}


class Follower:
    """Runs of one source, each going on from the position that the last one reached."""

    def __init__(self, path, **options):
        self.options = KernelLogOptions(name="log", path=path, **options)
        self.position = None

    @asynccontextmanager
    async def running(self):
        self.source = KernelLogSource(self.options)
        async with open_pool("n1", {"nvml": [KNOWN]}) as engines:
            await self.source.open(SourceContext("n1", engines, Twins(), position=self.position))
            try:
                while self.source.blind_spot() and not self.options.from_ and not self.position:
                    assert await self._next() == []
                yield self
            finally:
                await self.source.close()

    async def _next(self):
        with anyio.fail_after(PATIENCE):
            records, self.position, _ = await self.source.read()
        return records

    async def through(self, code):
        """The events up to the one with this code."""
        events = []
        while str(code) not in [event.tags.get("code") for event in events]:
            events += await self._next()
        return events

    async def codes_through(self, code):
        return [int(event.tags["code"]) for event in await self.through(code)]


@pytest.fixture
def log(tmp_path):
    append(path := tmp_path / "kern.log", "an old line", xid(1))
    return path


async def test_it_begins_at_the_end_unless_told_otherwise(log):
    async with Follower(log).running() as late, Follower(log, from_="start").running() as early:
        append(log, xid(2))
        assert await late.codes_through(2) == [2]
        assert await early.codes_through(2) == [1, 2]


def by_renaming(log):
    log.rename(log.with_name("kern.log.1"))
    log.touch()


def by_copying(log):
    shutil.copy(log, log.with_name("kern.log-20250301"))
    os.truncate(log, 0)


def by_compressing(log):
    log.with_name("kern.log.1.gz").write_bytes(gzip.compress(log.read_bytes()))
    log.unlink()
    log.touch()


@pytest.mark.parametrize("rotate", [by_renaming, by_copying, by_compressing])
@pytest.mark.parametrize("is_running", [True, False])
async def test_rotation_neither_repeats_nor_misses(log, rotate, is_running):
    def write_on():
        append(log, xid(3))
        rotate(log)
        append(log, "a line that makes the new file the longer one " * 20, xid(4))

    follower = Follower(log)
    async with follower.running():
        append(log, xid(2))
        assert await follower.codes_through(2) == [2]
        if is_running:
            write_on()
            assert await follower.codes_through(4) == [3, 4]
            return
    write_on()
    async with follower.running():
        assert await follower.codes_through(4) == [3, 4]


@pytest.mark.parametrize("rotate", [by_renaming, by_copying, by_compressing])
async def test_a_log_that_was_empty_at_the_stop_is_rotated(log, rotate):
    log.rename(older := log.with_name("kern.log.2"))
    os.utime(older, (1, 1))
    log.touch()
    follower = Follower(log)
    async with follower.running():
        await anyio.sleep(0.02)  # a file's time moves in ticks
    append(log, xid(3))
    rotate(log)
    append(log, xid(4))
    async with follower.running():
        assert await follower.codes_through(4) == [3, 4]


async def test_two_rotations_between_reads_and_a_copy_put_in_its_place(log):
    async with Follower(log).running() as follower:
        append(log, xid(2))
        log.rename(first := log.with_name("kern.log.2"))
        os.utime(first, (1, 1))
        append(log.with_name("kern.log.1"), xid(3))
        append(log, xid(4))
        assert await follower.codes_through(4) == [2, 3, 4]
        append(copy := shutil.copy(log, log.with_name("copy")), xid(5))
        copy.replace(log)
        assert await follower.codes_through(5) == [5]


async def test_a_writer_may_keep_the_old_file_for_a_while(log):
    async with Follower(log).running() as follower:
        by_renaming(log)
        append(log.with_name("kern.log.1"), xid(2))
        assert await follower.codes_through(2) == [2]
        append(log.with_name("kern.log.1"), xid(3))
        append(log, xid(4))
        assert await follower.codes_through(4) == [3, 4]
        append(log.with_name("kern.log.1"), xid(5))
        assert await follower.codes_through(5) == [5]


async def test_half_a_line_waits_for_the_rest_through_a_restart_too(log):
    follower = Follower(log)
    async with follower.running():
        with log.open("a") as file:
            file.write(
                f"NVRM: GPU at PCI:0000:2b:00: {UUID}\n{xid(2)}\nNVRM: Xid (PCI:0000:2b:00): 1"
            )
        assert await follower.codes_through(2) == [2]
    append(log, "19, Timeout")
    async with follower.running():
        [event] = await follower.through(119)
    assert event.tags["id"] == UUID


async def test_a_saved_log_may_lack_its_last_newline(log):
    log.write_text(xid(79))
    async with Follower(log, from_="start").running() as follower:
        assert await follower.codes_through(79) == [79]


async def test_a_storm_is_folded_and_a_kill_loses_none_of_its_count(log):
    follower = Follower(log)
    async with follower.running():
        append(log, *[xid(13)] * 300, xid(2))
        events = await follower.through(2)
    append(log, xid(3))
    async with follower.running():
        events += await follower.through(3)
    counts = [event.values["count"] for event in events if event.tags["code"] == "13"]
    assert (sum(counts), counts[:10]) == (300, [1] * 10)
    assert len(counts) < 30


async def test_whose_gpu_it_is(log):
    async with Follower(log).running() as follower:
        append(
            log,
            "Mar 28 15:02:27 n1.lab kernel: " + xid(2),
            "Mar 28 15:02:27 n2 kernel: " + xid(3),
            f"NVRM: GPU at PCI:0000:1a:00: {UUID}",
            xid(4),
        )
        ours, theirs, replaced = await follower.through(4)
    assert ours.tags.items() >= (KNOWN | {"host": "n1"}).items()
    assert theirs.series == ("n2", "gpu", "0000:1a:00.0")
    assert replaced.series == ("n1", "gpu", UUID)


async def test_a_log_that_has_gone_is_a_failure(log, monkeypatch):
    monkeypatch.setattr(tail, "_MISSING_SECONDS", 0)
    async with Follower(log).running() as follower:
        log.unlink()
        with pytest.raises(GpustreamError, match="has gone"):
            await follower.through(2)


async def test_a_named_pipe_outlasts_its_writers(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    async with Follower(pipe, from_="end").running() as follower:
        for code in (2, 3):
            append(pipe, xid(code))
            assert await follower.codes_through(code) == [code]


class Ring:
    """Stands in for /dev/kmsg, which no test may write to: one record a read, and overruns."""

    def __init__(self, monkeypatch):
        self.records, self._writers = [], []
        monkeypatch.setattr(kmsg, "os", self)

    def __getattr__(self, name):
        return getattr(os, name)

    def open(self, path, flags):
        reader, writer = socket.socketpair(type=socket.SOCK_SEQPACKET)
        reader.setblocking(False)
        self._writers = [writer.detach()]
        for record in self.records:
            os.write(self._writers[0], record)
        return reader.detach()

    def read(self, descriptor, size):
        if (record := os.read(descriptor, size)) == b"overrun":
            raise BrokenPipeError(errno.EPIPE, "Broken pipe")
        return record

    def close(self, descriptor):
        for one in (descriptor, self._writers.pop()):
            os.close(one)

    def add(self, sequence, text, priority=4):
        record = f"{priority},{sequence},1000,-;{text}\n SUBSYSTEM=pci\n".encode()
        self.records.append(record if sequence else b"overrun")
        for writer in self._writers:
            os.write(writer, self.records[-1])


async def test_the_kernels_own_log_through_restarts_overruns_and_a_reboot(monkeypatch):
    ring, follower = Ring(monkeypatch), Follower(Path("/dev/null"), from_="start")
    ring.add(7, xid(1))
    async with follower.running():
        ring.add(8, xid(79), priority=12)
        ring.add(None, "")
        ring.add(30, xid(2))
        events = await follower.through(2)
    assert sorted((e.tags["event"], e.values["count"]) for e in events) == [
        ("log_overrun", 21),
        ("xid", 1),
        ("xid", 1),
    ]
    ring.add(31, xid(3))
    async with follower.running():
        assert await follower.codes_through(3) == [3]
    monkeypatch.setattr(node, "boot_id", lambda: "another")
    ring.records.clear()
    ring.add(5, xid(4))
    async with follower.running():
        assert await follower.codes_through(4) == [4]


async def test_the_real_device_is_read_to_its_end():
    try:
        log = kmsg.Kmsg(Path("/dev/kmsg"), node.boot_id(), None, from_start=True)
    except OSError as error:
        pytest.skip(f"/dev/kmsg: {error.strerror}")
    try:
        while not log.is_caught_up:
            await log.read()
        assert log.cursor()["sequence"] > 0
    finally:
        log.close()


async def test_without_permission_it_says_how_to_get_it(monkeypatch):
    def refuse(self, cursor):
        raise PermissionError(errno.EPERM, "Operation not permitted", "/dev/kmsg")

    monkeypatch.setattr(KernelLogSource, "_open_log", refuse)
    with pytest.raises(GpustreamError, match=r"/dev/kmsg: Operation not permitted; .*CAP_SYSLOG"):
        async with Follower(Path("/dev/kmsg")).running():
            pass
