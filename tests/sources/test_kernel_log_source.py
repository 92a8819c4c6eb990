import errno
import gzip
import json
import os
import shutil
import socket
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from pathlib import Path

import anyio
import pytest

from gpustream import GpustreamError, node
from gpustream.drivers.inventory import Inventory
from gpustream.sources.base import SourceContext
from gpustream.sources.kernel_log import kmsg, source, tail
from gpustream.sources.kernel_log.source import KernelLogOptions, KernelLogSource
from gpustream.sources.services import AgentServices
from gpustream.watch.pool import EnginePool, open_pool
from tests.support.logs import UUID, append, xid
from tests.support.waiting import PATIENCE

KNOWN = {"entity": "gpu", "id": "GPU-known", "index": "4", "pci": "0000:1a:00.0", "serial": "7"}


class Follower:
    """This runs one source several times, each from the position that the last run reached."""

    def __init__(self, path, host="n1", **options):
        self.host = host
        self.options = KernelLogOptions(name="log", path=path, **options)
        self.position, self.history = None, []

    @asynccontextmanager
    async def running(self):
        self.source, is_first = KernelLogSource(self.options), not self.position
        async with open_pool(self.host, {"nvml": [KNOWN]}) as engines:
            await self.source.open(
                SourceContext(self.host, self.position, _services=AgentServices(engines))
            )
            try:
                while self.source.blind_spot() and self.options.from_ != "start" and is_first:
                    self.history += await self._next()
                    is_first = self.position["cursor"].get("history_end")
                yield self
            finally:
                await self.source.close()

    async def _next(self):
        with anyio.fail_after(PATIENCE):
            records, self.position = await self.source.read()
        return records

    async def through(self, code):
        """Return the events up to the one with this code."""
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


def dated(seconds_after_boot, code, host="n1"):
    when = datetime.fromtimestamp(node.boot_time_us() / 1e6 + seconds_after_boot, UTC)
    return f"{when.isoformat()} {host} kernel: NVRM: Xid (PCI:0000:1a:00): {code}, text"


async def test_a_first_run_takes_this_boots_faults_from_a_text_log(log):
    filler = ["a line that fills more than one reading"] * 1000
    append(log, dated(-60, 48), *filler, dated(1, 79), dated(1, 95, host="n2"), *filler, xid(64))
    async with Follower(log).running() as follower:
        append(log, xid(2))
        events = follower.history + await follower.through(2)
    assert [event.tags["code"] for event in events] == ["79", "2"]


async def test_a_restart_in_the_old_part_of_a_log_still_leaves_out_earlier_boots(log):
    append(log, *["a line that fills more than one reading"] * 1000, dated(-60, 48), dated(1, 79))
    follower = Follower(log)
    follower.position = {"path": "another"}  # so that it does not read on by itself
    async with follower.running():
        assert await follower._next() == []
    async with follower.running():
        assert await follower.codes_through(79) == [79]


@pytest.mark.parametrize(("vendor", "severity"), [("nvidia", "info"), ("amd", "critical")])
async def test_amd_graphics_that_fail_beside_nvidia_gpus(log, monkeypatch, vendor, severity):
    monkeypatch.setitem(KNOWN, "vendor", vendor)
    async with Follower(log).running() as follower:
        append(log, "[ 3.000000] amdgpu 0000:05:00.0: amdgpu: Fatal error during GPU init")
        [event] = await follower.through("probe")
    assert event.tags["severity"] == severity


async def test_old_lines_with_no_date_are_left_out_unless_it_begins_at_the_start(log):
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


def summary(events):
    return [event.tags.get("code", event.tags["event"]) for event in events]


def by_deleting(log):
    log.unlink()
    log.touch()


def by_truncating(log):
    os.truncate(log, 0)


def by_zstd(log):
    by_deleting(log)
    log.with_name("kern.log.1.zst").write_bytes(b"\x28\xb5\x2f\xfd" + bytes(range(99)))


def by_a_cut_archive(log):
    by_compressing(log)
    os.truncate(log.with_name("kern.log.1.gz"), 30)


@pytest.mark.parametrize(
    ("lose", "is_running"),
    [
        *((lose, False) for lose in (by_deleting, by_truncating, by_zstd, by_a_cut_archive)),
        (by_truncating, True),
    ],
)
async def test_lines_that_have_gone_unread_are_one_overrun(log, lose, is_running):
    def write_on():
        append(log, xid(3))
        lose(log)
        append(log, xid(4))

    follower, events = Follower(log), []
    async with follower.running():
        if is_running:
            write_on()
            events += await follower.through(4)
    if not is_running:
        write_on()
    for code in (5, 6):
        append(log, xid(code))
        async with follower.running():
            events += await follower.through(code)
    assert summary(events) == ["log_overrun", "4", "5", "6"]
    assert "kern.log was emptied or rotated away" in events[0].values["message"]


@pytest.mark.parametrize("is_running", [True, False])
async def test_the_rotated_files_after_those_that_have_gone_are_still_read(log, is_running):
    os.utime(log, (1, 1))

    def write_on():
        by_deleting(log)
        append(log.with_name("kern.log.1"), xid(3))
        append(log, xid(4))

    follower = Follower(log)
    async with follower.running():
        if is_running:
            write_on()
            assert summary(await follower.through(4)) == ["log_overrun", "3", "4"]
            return
    write_on()
    async with follower.running():
        assert summary(await follower.through(4)) == ["log_overrun", "3", "4"]


async def test_a_rotated_file_that_cannot_be_read_is_named(log):
    follower = Follower(log)
    async with follower.running():
        append(log, xid(2))
    os.utime(log.rename(log.with_name("kern.log.2")), (1, 1))
    log.touch()
    by_zstd(log)
    append(log, xid(4))
    async with follower.running():
        events = await follower.through(4)
    assert summary(events) == ["log_overrun", "2", "4"]
    assert events[0].values["message"].endswith("kern.log.1.zst is compressed with zstd")


async def test_a_log_that_was_empty_at_the_stop_is_moved_elsewhere(log):
    by_truncating(log)
    follower = Follower(log)
    async with follower.running():
        pass
    append(log, xid(3))
    log.rename(log.with_name("elsewhere"))
    append(log, xid(4))
    async with follower.running():
        assert summary(await follower.through(4)) == ["log_overrun", "4"]


async def test_a_log_that_begins_anew_at_each_boot_has_lost_nothing(log, monkeypatch):
    follower = Follower(log)
    async with follower.running():
        monkeypatch.setattr(node, "boot_id", lambda: "another")
    log.write_text(f"{xid(4)}\n")
    async with follower.running():
        assert summary(await follower.through(4)) == ["4"]


@pytest.mark.parametrize("batches_before_a_restart", [0, 1, 3, 5])
async def test_a_first_run_searches_the_rotated_files_too(log, batches_before_a_restart):
    def rotated(name, seconds_after_boot, *lines):
        data = "".join(f"{line}\n" for line in lines).encode()
        (path := log.with_name(name)).write_bytes(gzip.compress(data) if "gz" in name else data)
        os.utime(path, (seconds := node.boot_time_us() / 1e6 + seconds_after_boot, seconds))

    filler = [f"line {number}, which fills more than one reading" for number in range(2000)]
    rotated("kern.log.3", -99, dated(1, 74))
    rotated("kern.log.2.gz", 2, dated(1, 79), *filler[:1000], dated(-60, 48), xid(64))
    rotated("kern.log.1", 3, dated(2, 95), *filler[1000:], xid(64))
    append(log, dated(3, 94))
    shutil.copy(log, log.with_name("kern.log.bak"))
    follower, events = Follower(log), []
    follower.position = {"path": "another"}  # so that it does not read on by itself
    async with follower.running():
        for _ in range(batches_before_a_restart):
            events += await follower._next()
    async with follower.running():
        append(log, xid(2))
        events += await follower.through(2)
    assert summary(events) == ["79", "95", "94", "2"]


async def test_a_line_that_may_be_a_fault_is_an_overrun_and_a_quotation_is_only_counted(log):
    async with Follower(log).running() as follower:
        append(log, f"Mar 28 15:02:27 n1 mallory: {xid(79)}", "x" * 20_000 + xid(79), xid(2))
        assert summary(await follower.through(2)) == ["2"]
        append(log, "Mar 28 15:02:27 n1 kernel: [122B blob data]", xid(3))
        overrun, _ = await follower.through(3)
        assert overrun.values["message"].endswith("run it with --all")
        assert follower.source.figures() == {"lines_left_out": 3}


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


async def test_a_burst_is_merged_and_a_kill_loses_none_of_its_count(log):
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
    # The GPU is only remembered, so its index may be another's now.
    assert (KNOWN | {"host": "n1"}).items() - ours.tags.items() == {("index", KNOWN["index"])}
    assert theirs.series == ("n2", "gpu", "0000:1a:00.0")
    assert replaced.series == ("n1", "gpu", UUID)


@pytest.mark.parametrize(
    ("host", "logged", "is_the_same"),
    [
        ("gpu7.example.com", "gpu7", True),
        ("gpu7", "GPU7.example.com", True),
        ("GPU7.Example.com", "gpu7.example.com", True),
        ("gpu7.example.com", "gpu7.example.org", False),
        ("gpu7.example.com", "gpu70", False),
        ("10.0.0.7", "10", False),
    ],
)
async def test_a_host_is_known_with_or_without_its_domain(log, host, logged, is_the_same):
    async with Follower(log, host).running() as follower:
        append(log, f"Mar 28 15:02:27 {logged} kernel: {xid(79)}")
        [event] = await follower.through(79)
    expected = (host, "gpu", "GPU-known") if is_the_same else (logged, "gpu", KNOWN["pci"])
    assert event.series == expected


async def test_the_json_of_journalctl_is_followed(tmp_path):
    def entry(message, transport):
        return json.dumps({"_TRANSPORT": transport, "_HOSTNAME": "n1", "MESSAGE": message})

    (log := tmp_path / "journal.json").touch()
    async with Follower(log).running() as follower:
        append(log, entry(xid(48), "stdout"), entry([*xid(79).encode()], "kernel"))
        [event] = await follower.through(79)
    assert event.series == ("n1", "gpu", "GPU-known")


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (xid(79).encode("utf-16"), "is text in UTF-16, which `gpustream scan` reads"),
        (xid(79).encode("utf-16-le"), "is not a kernel log: .* no byte order mark"),
        (
            gzip.compress(gzip.compress(b"", mtime=0), mtime=0),
            "is not a kernel log: it is compressed twice",
        ),
        (b'{"v":1,"kind":"sample"}\n', "is not a kernel log: it is gpustream's own"),
        (b'{\n\t"MESSAGE" : "a"\n}\n', "is JSON whose entries are not one to a line"),
    ],
)
async def test_what_it_cannot_follow_is_a_failure_at_the_start_or_later(log, data, said):
    log.write_bytes(b"")
    async with Follower(log).running() as follower:
        log.write_bytes(data)
        with pytest.raises(GpustreamError, match=said):
            await follower.through(79)
    with pytest.raises(GpustreamError, match=said):
        async with Follower(log).running():
            pass


@pytest.mark.parametrize("data", [bytes(range(1, 256)), b"0, 312 W\n" * 9])
async def test_it_is_blind_until_a_line_shows_the_file_to_be_a_log(log, data):
    log.write_bytes(data)
    async with Follower(log, from_="end").running() as follower:
        assert "kern.log is not a kernel log" in follower.source.blind_spot()
        append(log, "", xid(2))
        await follower.through(2)
        assert "not a kernel log" not in (follower.source.blind_spot() or "")


async def test_a_ports_error_goes_to_the_gpu_that_the_machine_has_below_it(log, monkeypatch):
    monkeypatch.setenv("GPUSTREAM_SYSFS", str(log.parent))
    monkeypatch.setattr(EnginePool, "gpus", lambda self: [KNOWN | {"vendor": "nvidia"}])
    for port, bus in (("0000:18:02.0", 0x1A), ("0000:18:03.0", 0x1B)):
        (folder := log.parent / "bus/pci/devices" / port).mkdir(parents=True)
        for name in ("secondary_bus_number", "subordinate_bus_number"):
            (folder / name).write_text(f"{bus}\n")
    async with Follower(log).running() as follower:
        append(
            log,
            "pcieport 0000:18:03.0: pciehp: Slot(5): Link Down",
            "Mar 28 15:02:27 n2 kernel: pcieport 0000:18:02.0: pciehp: Slot(4): Link Down",
            "pcieport 0000:18:02.0: pciehp: Slot(4): Link Down",
            "pci 0000:1a:00.0: AER: can't recover (no error_detected callback)",
        )
        events = await follower.through("unrecovered")
    assert [(event.tags["code"], *event.series) for event in events] == [
        (code, "n1", "gpu", "GPU-known") for code in ("link_down", "unrecovered")
    ]


async def test_a_hang_waits_a_moment_for_the_line_that_names_its_gpu(log, monkeypatch):
    async def write_on(seconds):
        if seconds == source._FOLLOW_UP_SECONDS:
            append(log, "amdgpu 0000:1a:00.0: amdgpu: GPU reset begin!")

    async with Follower(log, from_="end").running() as follower:
        monkeypatch.setattr(anyio, "sleep", write_on)
        append(log, "[drm:amdgpu_job_timedout [amdgpu]] *ERROR* ring gfx timeout, signaled seq=1")
        events = await follower.through("begun")
    assert [(event.tags["code"], event.tags["id"]) for event in events] == [
        ("hung", "GPU-known"),
        ("begun", "GPU-known"),
    ]


def failed_start(address):
    return f"[    0.000001] NVRM: GPU {address}: RmInitAdapter failed! (0x62:0x40:1860)"


async def test_a_failure_to_start_is_over_once_the_driver_has_attached_the_gpu(log, monkeypatch):
    inventory, gpus = Inventory(), [{"pci": KNOWN["pci"]}, {"pci": "0000:2a:00.0"}]
    inventory.update(gpus, unattached=[1])
    monkeypatch.setattr(EnginePool, "attached_us", lambda _, at: inventory.attached_us.get(at, 0))
    append(log, *(failed_start(gpu["pci"]) for gpu in gpus))
    follower = Follower(log, from_="start")
    async with follower.running():
        failures = (await follower.through("adapter"))[1:]
    assert [event.tags["severity"] for event in failures] == ["info", "critical"]
    inventory.update(gpus, unattached=[])
    async with follower.running():
        [started] = await follower.through("gpu")
    assert (started.tags["event"], started.tags["pci"]) == ("started", "0000:2a:00.0")


async def test_a_mismatch_that_a_reload_has_resolved_is_no_fault_any_more(log):
    mismatch, reload = "[ 0.000001] NVRM: API mismatch: Please", "NVRM: loading NVIDIA UNIX"
    append(log, mismatch, *["a line that fills more than one reading"] * 1000, reload, mismatch)
    follower = Follower(log, from_="start")
    async with follower.running():
        events = await follower.through("driver")
        events += await follower.through("library")
    assert [event.tags["severity"] for event in events[1:]] == ["info", "info", "critical"]
    append(log, reload)
    async with follower.running():
        assert [event.tags["event"] for event in await follower.through("driver")] == ["started"]


async def test_a_log_that_has_gone_is_a_failure(log, monkeypatch):
    monkeypatch.setattr(tail, "_MISSING_SECONDS", 0)
    async with Follower(log).running() as follower:
        log.unlink()
        with pytest.raises(GpustreamError, match="has gone"):
            await follower.through(2)


async def test_a_named_pipe_outlasts_its_writers(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    async with Follower(pipe, from_="start").running() as follower:
        for code in (2, 3):
            append(pipe, xid(code))
            assert await follower.codes_through(code) == [code]


class Ring:
    """This imitates /dev/kmsg, which no test may write to: one record a read, and overruns."""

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
        for end in (descriptor, self._writers.pop()):
            os.close(end)

    def add(self, sequence, text, priority=4, uptime_us=1000):
        record = f"{priority},{sequence},{uptime_us},-;{text}\n SUBSYSTEM=pci\n".encode()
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
    monkeypatch.setattr(node, "boot_id", lambda: "a third, long before the agent starts")
    ring.records.clear()
    ring.add(9000, xid(5), uptime_us=3600 * 10**6)
    async with follower.running():
        assert summary(await follower.through(5)) == ["log_overrun", "5"]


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
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted", "/dev/kmsg")

    monkeypatch.setattr(KernelLogSource, "_open_log", refuse)
    with pytest.raises(GpustreamError, match=r"/dev/kmsg: Operation not permitted; .*CAP_SYSLOG"):
        async with Follower(Path("/dev/kmsg")).running():
            pass
