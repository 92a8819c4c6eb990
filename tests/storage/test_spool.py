"""Queues on disk: the steps of a save, without the agent around them."""

import shutil
import tempfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpustream.delivery.failing_records import OutOfTurn
from gpustream.storage import queue as queue_module
from gpustream.storage.database import Database, StateRefused
from gpustream.storage.disk_writer import DiskWriter, SavePlan
from gpustream.storage.queue_set import QueueSet
from gpustream.storage.spool import frames
from gpustream.storage.spool.files import SpoolFiles
from tests.support import strategies
from tests.support.queues import take
from tests.support.records import alert, event, sample

MAKERS = {"sample": lambda time: sample(time, up=1), "event": event, "alert": alert}


class Run:
    """This is one run of an agent that has one sink."""

    def __init__(self, folder, max_size=1 << 16, name="a/b"):
        self.disk, self.queues = DiskWriter(folder), QueueSet()
        self.queue = self.queues.get(name)
        self.queue.configure(max_size, samples=True, urgent=True)
        self.queues.in_use = [self.queue]
        state, backlogs = self.disk.open()
        self.queues.resume({k: msgspec.json.decode(v) for k, v in state.items()}, backlogs)

    def put(self, *records):
        self.queue.put(list(records), 0, 0)
        self.queue.drop_overflow()

    def plan(self):
        counts = self.queues.saved_counts().items()
        plan = SavePlan({key: value and msgspec.json.encode(value) for key, value in counts})
        self.queues.plan(plan)
        return plan

    def save(self, plan=None):
        plan = plan or self.plan()
        self.queues.conclude(plan, result := self.disk.save(plan))
        return result

    def drain(self):
        records = []
        while self.queue.counts.queued:
            self.save()
            records += (batch := take(self.queue))
            self.queue.settle(len(batch), 0)
        self.save()
        return records

    def kill(self):
        self.disk.close()

    def balances(self):
        counts = self.queue.counts
        return counts.received == counts.written + counts.queued + counts.dropped + counts.rejected


def files(folder):
    return sorted(folder.glob("spool/*/*"))


def backlog(folder, count=100):
    run, records = Run(folder), [sample(t, up=1) for t in range(count)]
    for record in records:
        run.put(record)
    run.save()
    run.kill()
    return records


def test_a_backlog_is_mostly_not_in_memory_and_alerts_overtake_it(tmp_path):
    records = backlog(tmp_path)
    run = Run(tmp_path)
    run.put(alert(0))
    run.save()
    assert run.queue.samples.memory <= 2 * 2500 < run.queue.size // 4
    assert run.drain() == [alert(0), *records]
    assert files(tmp_path) == []
    run.kill()


def test_a_full_spool_drops_samples_then_events_and_frees_the_disk(tmp_path):
    run = Run(tmp_path)
    for time in range(2000):
        run.put(MAKERS["alert" if time % 50 == 0 else "event"](time), sample(time, up=1))
        if time % 7 == 0:
            run.save()
    run.save()
    assert sum(path.stat().st_size for path in files(tmp_path)) <= 1 << 16
    run.kill()
    run = Run(tmp_path)
    out = run.drain()
    assert [record for record in out if record.kind == "alert"] == list(
        map(alert, range(0, 2000, 50))
    )
    assert event(1999) in out
    assert len([record for record in out if record.kind == "sample"]) < 5
    assert (run.queue.counts.dropped, run.queue.counts.damaged) == (4000 - len(out), 0)
    run.kill()


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:300]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"GPU-0", b"GPU-1", 1)),
        Path.unlink,
    ],
)
def test_damage_is_skipped_and_counted(tmp_path, damage):
    records = backlog(tmp_path)
    damage(files(tmp_path)[3])
    run = Run(tmp_path)
    out = run.drain()
    assert out == [record for record in records if record in out]
    assert 0 < run.queue.counts.damaged == run.queue.counts.dropped == 100 - len(out) < 10
    run.kill()


def test_the_backlog_outlives_any_flipped_bit_of_its_database(tmp_path):
    records = backlog(tmp_path / "sound", count=20)
    data = (tmp_path / "sound/state.db").read_bytes()
    schema = data.index(b"CREATE TABLE")
    for place in (0, 16, 18, 28, 61, 100, 104, schema - 12, schema + 14, schema + 25, 4100, 8190):
        folder = shutil.copytree(tmp_path / "sound", tmp_path / str(place))
        (folder / "backup.db").unlink()
        (folder / "state.db").write_bytes(
            data[:place] + bytes([data[place] ^ 128]) + data[place + 1 :]
        )
        run = Run(folder)
        assert (run.drain(), run.balances(), run.save().error) == (records, True, None), place
        run.kill()


def test_the_backlog_outlives_commits_that_the_database_has_lost(tmp_path):
    run, records = Run(tmp_path / "a"), [sample(t, up=1) for t in range(60)]
    for record in records:
        run.put(record)
        run.save()
        if record is records[2]:
            run.disk.database.sync()
    shutil.copytree(
        tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("*-wal", "backup*")
    )
    run.kill()
    run = Run(tmp_path / "b")
    assert (run.drain(), run.balances()) == (records, True)
    run.kill()


def test_a_folder_that_is_deleted_while_in_use_is_made_and_locked_again(tmp_path):
    run = Run(folder := tmp_path / "state")
    run.disk.database.write({"kept": b"1"})
    shutil.rmtree(folder)
    assert not run.save().error
    with pytest.raises(StateRefused):
        Run(folder)
    run.kill()
    again = Database(folder)
    assert again.open()[0]["kept"] == b"1"
    again.close()


def test_deleting_the_folder_of_a_sink_that_has_gone_ends_its_backlog(tmp_path):
    backlog(tmp_path)
    shutil.rmtree(tmp_path / "spool")
    run = Run(tmp_path, name="another")
    assert run.queues.orphans() == {}
    run.kill()


def test_a_database_that_is_damaged_while_in_use_is_made_again(tmp_path):
    run = Run(tmp_path)
    run.disk.database.write({"kept": b"1"})
    run.disk.database._connection.execute("DROP TABLE state")
    run.put(alert(0))
    assert run.save().is_committed
    run.kill()
    run = Run(tmp_path)
    assert (run.drain(), run.disk.database._held["kept"]) == ([alert(0)], b"1")
    run.kill()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_read_only_look_sees_the_write_ahead_log_and_changes_no_file(tmp_path):
    database = Database(tmp_path / "running")
    database.open()
    database.write({"alerts": b"[1]"})
    with pytest.raises(StateRefused):
        Database(tmp_path / "running").read_only()
    killed = shutil.copytree(tmp_path / "running", tmp_path / "killed")
    database.close()
    assert b"[1]" not in (killed / "state.db").read_bytes()
    (damaged := tmp_path / "damaged").mkdir()
    (damaged / "state.db").write_bytes(b"not a database" * 100)
    (empty := tmp_path / "empty").mkdir()

    before = contents(tmp_path)
    found = [Database(path).read_only() for path in (killed, tmp_path / "running", damaged, empty)]
    assert found == [{"alerts": b"[1]"}, {"alerts": b"[1]"}, {}, {}]
    assert contents(tmp_path) == before


def test_a_record_that_is_written_out_of_turn_is_saved_at_once(tmp_path):
    run = Run(tmp_path)
    run.put(alert(0), event(1))
    run.save()
    assert not run.queues.needs_the_disk()
    OutOfTurn(run.queue).note_written(event(1))
    assert run.queues.needs_the_disk()
    run.save()
    assert not run.queues.needs_the_disk()
    run.kill()
    run = Run(tmp_path)
    assert OutOfTurn(run.queue).is_written(event(1))
    run.kill()


def test_an_alert_that_was_written_but_not_committed_does_not_count(tmp_path, monkeypatch):
    run = Run(tmp_path)
    run.put(alert(0))
    run.save()
    run.put(alert(1), sample(1, up=1))
    monkeypatch.setattr(run.disk.database, "write", lambda changes: None)
    run.save()
    run.kill()
    run = Run(tmp_path)
    assert (run.drain(), files(tmp_path)) == ([alert(0), sample(1, up=1)], [])
    run.kill()


def test_while_the_disk_fails_memory_is_bounded_and_nothing_on_disk_goes(tmp_path, monkeypatch):
    def full(self, margin=1.0):
        raise OSError("full")

    records = backlog(tmp_path)
    monkeypatch.setattr(queue_module, "MEMORY_BYTES", 1 << 14)
    run = Run(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(SpoolFiles, "require_room", full)
        for time in range(100, 400):
            run.put(sample(time, up=1))
            assert run.save().error
        assert run.queue.samples.memory <= 1 << 14
    assert not run.save().error
    run.kill()
    run = Run(tmp_path)
    out = run.drain()
    assert (out[:100], out[-1]) == (records, sample(399, up=1))
    assert run.queue.counts.dropped == 400 - len(out)
    run.kill()


@given(st.lists(strategies.records, min_size=1, max_size=6), st.integers(0), st.integers(0, 7))
def test_a_flipped_bit_costs_one_frame(records, place, bit):
    whole = [frames.frame([record], number) for number, record in enumerate(records)]
    data = bytearray(b"".join(map(frames.encode, whole)))
    assert [frames.unpack(frame.packed) for frame in frames.decode(data)] == [[r] for r in records]
    data[place % len(data)] ^= 1 << bit
    found = list(frames.decode(bytes(data)))
    assert (len(found), set(found) < set(whole)) == (len(whole) - 1, True)


STEPS = st.lists(
    st.lists(st.sampled_from(list(MAKERS)), min_size=1, max_size=12)
    | st.sampled_from(["take", "plan", "save", "save", "kill"])
    | st.integers(0, 15),
    max_size=60,
)


@settings(max_examples=150)
@given(STEPS, st.sampled_from([1 << 13, 1 << 15, 1 << 20]))
def test_whatever_is_interleaved_nothing_committed_is_lost_uncounted(steps, max_size):
    with tempfile.TemporaryDirectory(
        dir="/dev/shm" if Path("/dev/shm").is_dir() else None
    ) as scratch:
        run, clock = Run(Path(scratch), max_size), iter(range(10**6))
        given_, committed, out, batch, planned = [], [], [], [], None
        for step in [*steps, 0, "save", "save", "kill"]:
            if isinstance(step, list):
                given_ += (records := [MAKERS[kind](next(clock)) for kind in step])
                run.put(*records)
            elif step == "take":
                batch = batch or take(run.queue)
            elif isinstance(step, int):
                run.queue.settle(len(batch[:step]), 0)
                out, batch = out + batch[:step], []
            elif step == "kill":
                run.kill()
                run, given_, batch, planned = (
                    Run(Path(scratch), max_size),
                    list(committed),
                    [],
                    None,
                )
            else:
                planned = planned or (run.plan(), list(given_))
                if step == "save":
                    assert not run.save(planned[0]).error
                    committed, planned = planned[1], None
            assert run.balances()
        out += run.drain()
        counts = run.queue.counts
        run.kill()
        assert (counts.damaged, run.queue.size, files(Path(scratch))) == (0, 0, [])
    assert len([record for record in committed if record not in out]) <= counts.dropped
    assert counts.dropped == 0 or max_size < 1 << 20
    # Alerts and events keep their order among each other too, while they fit in one write.
    groups = [{"sample"}, {"event"}, {"alert"}, *[{"event", "alert"}] * (max_size == 1 << 20)]
    if counts.dropped == 0:
        for kinds in groups:
            times = [r.time_us for r in out if r.kind in kinds]
            assert list(dict.fromkeys(times)) == sorted(set(times))


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:150])]
)
def test_damage_to_one_file_at_a_time_loses_no_alert(tmp_path, damage):
    run, records = Run(tmp_path), [alert(time) for time in range(3)]
    for record in records:
        run.put(record)
    run.save()
    for path in files(tmp_path):
        run.kill()
        damage(path)
        run = Run(tmp_path)
        run.save()
    assert (run.drain(), run.queue.counts.dropped, files(tmp_path)) == (records, 0, [])
    run.kill()
