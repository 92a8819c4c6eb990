"""A partition's tasks in a real agent, with messages fed by hand and sinks that take nothing."""

import json
from types import SimpleNamespace

import pytest

from gpustream.alerts import agent_alerts
from gpustream.alerts.silences import Silence
from gpustream.config import loader
from gpustream.formats import heartbeat, jsonl
from gpustream.node import now_us
from gpustream.records import Record
from gpustream.runtime.agent import Agent
from gpustream.runtime.fleet import first_task, moves, saved_forms, saved_sinks
from gpustream.runtime.fleet.partition import Partition
from gpustream.runtime.fleet.saved_forms import DEPARTURE, HISTORY, HOST, NOTE, Key
from gpustream.runtime.fleet.saved_partition import SavedPartition
from gpustream.runtime.fleet.task_state import snapshots_of
from tests.support.fleet import agents_alert, beat, fresh

HOT = {"type": "threshold", "rules": [{"name": "hot", "field": "temperature_celsius", "above": 85}]}


def webhook(name):
    return {"type": "webhook", "name": name, "url": f"http://127.0.0.1:9/{name}"}


def kafka(topic):
    return {"type": "kafka", "name": topic, "brokers": "127.0.0.1:9", "topic": topic}


class Copy:
    """An agent that is never run, so that a test decides what each sink has taken."""

    def __init__(self, folder, sinks, transforms=(), topics=("t",)):
        self._folder, self.log = folder, []
        sources = [kafka(topic) | {"group": topic} for topic in topics]
        self._pipeline = {"sources": sources, "transforms": list(transforms)}
        self.agent = Agent(self._config(sinks))
        self.fleet, self.sinks = self.agent._fleet, self.agent.pipeline.sinks
        self.shares = [self.fleet.share_of(each) for each in self.agent.pipeline.config.sources]
        self.partitions = [self._begin(share) for share in self.shares]
        self.partition = self.partitions[0]

    def _config(self, sinks):
        text = json.dumps(self._pipeline | {"sinks": sinks})
        return loader.parse(text.encode(), self._folder / "pipeline.yaml")

    def _begin(self, share):
        context, saved = share.owned.context, SavedPartition("g", "t", 0)
        context.partition_count = 1
        saved.claim(0)
        partition = share.owned.started[0] = Partition(context, saved)
        first_task.begin(context, partition, first_task.FirstOffsets({}, None))
        return partition

    def reload(self, sinks):
        self.agent.pipeline.reconfigure(self._config(sinks))
        self.fleet.reconfigure()

    def feed(self, *records, partition=None):
        for record in records:
            value, ms = jsonl.encode(record), record.time_us // 1000
            self.log.append(
                SimpleNamespace(offset=len(self.log), value=value, timestamp=ms, headers=[])
            )
        partition = partition or self.partition
        self._read(partition, partition.lead, self.log[-len(records) :])

    def catch_up(self):
        for task in list(self.partition.tasks):
            self._read(self.partition, task, self.log[task.offsets()["t"] :])

    def _read(self, partition, task, messages):
        [(topic, position)] = task.positions.items()
        position._search = None  # No broker is there to confirm the log.
        partition.process(task, topic, messages)

    def save(self, partition=None):
        (partition := partition or self.partition).checkpoint()
        partition.save_safe_checkpoints()
        return partition.safe_offsets()

    def take(self, sink):
        """Empty a sink's queue, and return each record's kind, or an alert's state or reason."""
        queue, taken = self.sinks.queue_of(sink), []
        for lane in queue.lanes:
            while records := queue.take((lane,), 10**6):
                taken += records
                queue.settle(len(records))
        return [
            each.values.get("reason", each.values.get("state", each.kind))
            for each in taken
            if each.kind != "sample"
        ]

    def stall(self, sink):
        """Fill a sink's queue, and have it split off."""
        while self.sinks.has_room(sink):
            self.feed(*(fresh("filler", gpu, temperature_celsius=50.0) for gpu in range(100)))
        [running] = (each for each in self.sinks.running if each.name == sink)
        running.problem = lambda: "down"
        self.partition.review()
        assert len(self.partition.tasks) == 2


@pytest.fixture
def store(tmp_path):
    path = str(tmp_path / "out.jsonl")
    return {"type": "file", "name": "store", "path": path, "buffer": {"max_size": "16KiB"}}


def clear(alert):
    tags = alert.tags | {"event": "clear", "severity": "info"}
    return Record("event", now_us(), tags, {"alert_id": alert.values["alert_id"], "message": "ok"})


async def test_a_renamed_sink_gets_what_was_queued_under_its_old_name(tmp_path):
    copy = Copy(tmp_path, [webhook("old")])
    copy.feed(agents_alert("n1", "a"))
    copy.reload([webhook("new")])
    assert copy.save() == {"t": 0}
    copy.catch_up()
    assert copy.take("new") == ["firing"]
    assert not copy.agent._store.queues.orphans()


async def test_a_sink_that_a_reload_brings_back_gets_what_it_missed(tmp_path, store):
    copy = Copy(tmp_path, [store, webhook("pager")])
    copy.feed(agents_alert("n1", "a"))
    assert copy.take("pager") == ["firing"]
    copy.save()
    copy.reload([store])
    copy.feed(agents_alert("n1", "a", "resolved"))
    copy.reload([store, webhook("pager")])
    copy.catch_up()
    assert len(copy.take("pager")) == 1 and len(copy.partition.tasks) == 1


async def test_two_sinks_that_are_equally_far_behind_resume_in_one_task(tmp_path, store):
    copy = Copy(tmp_path, sinks := [store, webhook("a"), webhook("b")])
    copy.save()
    copy.reload([store])
    copy.feed(fresh("n1", up=1))
    copy.reload(sinks)
    assert [sorted(task.sinks) for task in copy.partition.tasks] == [["store"], ["a", "b"]]


async def test_losing_a_partition_keeps_what_another_source_queued_for_the_same_host(tmp_path):
    copy = Copy(tmp_path, [webhook("pager")], topics=("t", "u"))
    copy.feed(fresh("n1", up=1), agents_alert("n2", "b"))
    copy.feed(agents_alert("n1", "a"), partition=copy.partitions[1])
    copy.shares[0].owned.assign(set())
    assert copy.save(copy.partitions[1]) == {"u": 0}
    assert copy.take("pager") == ["firing"]


async def test_losing_a_partition_withdraws_the_records_of_a_host_that_has_just_left(tmp_path):
    copy = Copy(tmp_path, [webhook("pager")])
    copy.feed(agents_alert("n1", "a"))
    copy.partition.lead._depart("n1")
    copy.shares[0].owned.assign(set())
    assert copy.take("pager") == []


async def test_what_a_reader_that_has_gone_did_not_get_is_never_committed(tmp_path):
    copy = Copy(tmp_path, [{"type": "stdout"}])
    copy.feed(agents_alert("n1", "a"))
    copy.sinks.deliveries = []
    assert copy.save() == {"t": 0}


async def test_an_idle_partition_does_not_merge_a_sink_that_is_still_full(tmp_path, store):
    copy = Copy(tmp_path, [store, webhook("pager")], [HOT])
    copy.stall("store")
    partition, end = copy.partition, len(copy.log)
    partition.lead.positions["t"].note_answer(now_us() // 1000, end)
    partition.note_answers(partition.lead)
    assert len(partition.tasks) == 2
    copy.take("store")
    partition.note_answers(partition.lead)
    assert len(partition.tasks) == 1


async def test_a_sink_that_was_behind_gets_each_alert_once_and_uses_up_its_notes(tmp_path, store):
    copy = Copy(tmp_path, [store, webhook("pager")], [HOT])
    copy.stall("store")
    for number in range(50):
        copy.feed(fresh(f"n{number}", temperature_celsius=95.0))
    assert len(copy.partition.progress["store"].notes) == 50
    copy.catch_up()
    assert copy.take("store") == copy.take("pager") == ["firing"] * 50
    assert not copy.partition.progress["store"].notes


async def test_each_sink_gets_one_clear_event(tmp_path, store):
    rules = {"type": "threshold", "rules": [{"name": "xid", "event": "xid"}]}
    copy = Copy(tmp_path, [store, webhook("a"), webhook("b")], [rules])
    tags = fresh("n1").tags | {"event": "xid", "severity": "warning", "code": "48"}
    copy.feed(Record("event", now_us(), tags, {"message": "Xid 48"}))
    copy.take("store")
    [alert] = copy.fleet.alerts()
    assert copy.fleet.clear(alert, clear(alert)) is None
    assert copy.take("store") == ["cleared", "event"]


async def test_a_resolution_after_the_copys_conclusion_goes_only_to_kafka(tmp_path):
    copy = Copy(tmp_path, [webhook("pager"), kafka("out")])
    copy.feed(alert := agents_alert("n1", "a"))
    assert copy.fleet.clear(alert, clear(alert)) is None
    copy.feed(*[agents_alert("n1", "a", "resolved")] * 2)
    assert copy.take("pager") == ["firing", "cleared"]
    assert len(copy.take("out")) == 2


async def test_a_relay_that_repeats_many_heartbeats_ends_no_alert(tmp_path):
    copy = Copy(tmp_path, [webhook("pager")])
    before, alert = [beat("n1") for _ in range(10)], agents_alert("n1", "a")
    stream = [*before, alert, *(beat("n1", alert) for _ in range(10))]
    copy.feed(*stream, *stream)
    assert copy.take("pager") == ["firing"]


async def test_another_fleets_heartbeats_do_not_keep_a_dead_host_alive(tmp_path):
    rules = {"type": "threshold", "rules": [{"name": "silent", "absent": "1m"}]}
    copy = Copy(tmp_path, [webhook("pager")], [rules])
    start_us = now_us() - 48 * 3600 * 10**6

    def sample(host, time_us):
        return Record("sample", time_us, fresh(host).tags, {"up": 1})

    copy.feed(sample("dead", start_us))
    tags = {"host": "dead", "entity": "component", "id": "fleet:other", "origin": "fleet:other"}
    for hour in range(30):
        for second in range(3, 90, 3):
            time_us = start_us + (hour * 3600 + second) * 10**6
            copy.feed(sample("live", time_us), heartbeat.build(time_us, tags, {}, [], []))
    assert copy.take("pager") == ["firing", "expired"]


@pytest.mark.parametrize(
    "rule", [{"keep": {"tags": {"entity": "gpu"}}}, {"drop": {"tags": {"entity": "node"}}}]
)
async def test_a_filter_on_the_entity_lets_heartbeats_pass(tmp_path, rule):
    copy = Copy(tmp_path, [kafka("out")], [{"type": "filter", **rule}])
    copy.feed(beat("n1"))
    assert copy.sinks.queue_of("out").heartbeats


@pytest.mark.parametrize("value", [b'{"v":2,"records":[]}', b"{", b"[]"])
def test_a_state_that_cannot_be_decoded_is_refused_before_it_is_used(value):
    saved = SavedPartition("g", "t", 0)
    saved.entries[Key(HISTORY, "", "n1")] = value
    with pytest.raises(ValueError, match=r"Invalid|Expected|truncated"):
        saved_sinks.check_readable(saved)


async def test_a_copy_is_healthy_while_samples_come(tmp_path):
    copy = Copy(tmp_path, [{"type": "prometheus", "listen": "127.0.0.1:9"}])
    assert copy.sinks._sampling.stall()
    copy.feed(fresh("n1", up=1))
    assert not copy.sinks._sampling.stall()


async def test_another_pipeline_cannot_resolve_this_ones_alert(tmp_path):
    copy = Copy(tmp_path, [webhook("pager")], [HOT])
    copy.feed(fresh("n1", temperature_celsius=95.0))
    [alert] = copy.fleet.alerts()
    copy.feed(alert.with_values(alert.values | {"state": "resolved", "origin": "fleet:other"}))
    assert copy.take("pager") == ["firing"] and copy.fleet.alerts()


async def test_a_fresh_group_ends_the_alerts_that_it_once_published(tmp_path):
    copy = Copy(tmp_path, [kafka("t")], [HOT])
    copy.feed(fresh("n1", temperature_celsius=50.0), agents_alert("n1", "a", origin="fleet:t"))
    copy.partition.lead.send_heartbeats()
    [sent] = copy.sinks.queue_of("t").next_heartbeats(9)
    assert sent.tags["host"] == "n1" and not heartbeat.contents_of(sent).alert_ids


async def test_a_fresh_group_saves_that_it_once_published_an_alert(tmp_path):
    copy = Copy(tmp_path, [kafka("t")], [HOT])
    copy.feed(fresh("n1", temperature_celsius=50.0))
    copy.save()
    copy.feed(agents_alert("n1", "a", origin="fleet:t"))
    copy.reload([kafka("t")])
    assert copy.partition.lead.hosts.by_name["n1"].has_raised


async def test_the_history_shows_an_alert_as_firing_again_after_a_wrong_conclusion(tmp_path):
    copy = Copy(tmp_path, [webhook("pager")])
    copy.feed(alert := agents_alert("n1", "a"))
    copy.fleet.clear(alert, clear(alert))
    copy.feed(beat("n1", alert))
    assert [each.values["state"] for each in copy.fleet.history()] == ["firing"]


async def test_a_host_that_has_moved_loses_its_alert_only_after_a_wait_with_a_working_sink(
    tmp_path,
):
    def is_listed_after(seconds):
        copy.feed(fresh("n1", up=1))
        task = copy.partition.lead
        task.positions["t"].note_answer(now_us() // 1000, len(copy.log))
        task.review_moves(seconds)
        copy.feed(beat("n1"))
        return bool(copy.fleet.alerts())

    copy = Copy(tmp_path, [webhook("pager")])
    copy.feed(agents_alert("n1", "a"))
    copy.partition.lead.hosts.begin_settling("n1")
    assert is_listed_after(70)
    copy.reload([webhook("pager")])  # This rebuilds the task from its encoded hosts.
    assert is_listed_after(70)
    [pager] = copy.sinks.running
    pager.problem = lambda: "down"
    assert is_listed_after(3600)
    pager.problem = lambda: None
    assert not is_listed_after(10)
    assert copy.take("pager") == ["firing", "lost"]


async def test_a_host_that_comes_back_unannounced_does_not_lose_its_alert(tmp_path):
    """A new topic's messages can be read before its log or its partitions are known to be new."""

    def is_listed_with(count):
        copy.shares[0].owned.context.partition_count = count
        copy.partition.review()
        copy.feed(beat("n0"))
        return bool(copy.fleet.alerts())

    copy = Copy(tmp_path, [webhook("pager")])
    copy.feed(agents_alert("n0", "a"))  # Its hash chooses this partition out of 4, but not of 7.
    assert is_listed_with(7) and is_listed_with(4)
    copy.partition.lead.hosts.settle(2, longest_seconds=1)
    assert not is_listed_with(4)


@pytest.mark.parametrize("after", ["a move", "a reset of the offsets"])
async def test_heartbeats_go_on_for_a_host_whose_alerts_have_all_ended(tmp_path, after):
    """Only a heartbeat can end such an alert for a consumer that has missed its resolution."""
    old, new = (Copy(tmp_path, [kafka("t")], [HOT]) for _ in range(2))
    old.feed(fresh("n1", temperature_celsius=95.0))
    old.feed(fresh("n1", temperature_celsius=50.0))
    assert not old.fleet.alerts()
    new.feed(fresh("n1", temperature_celsius=50.0))
    [snapshot] = snapshots_of(old.partition.lead, 1)
    if after == "a move":
        saved = saved_forms.decode(snapshot.hosts["n1"], saved_forms.SavedHost)
        moves.take_in_host(new.partition.lead, "t", "n1", saved, new.partition.history)
    else:
        new.partition.saved.put(Key(HOST, "t", "n1"), snapshot.hosts["n1"])
        first_task.adopt_saved_alerts(new.partition, new.partition.saved)
    new.partition.lead.send_heartbeats()
    assert [each.tags["host"] for each in new.sinks.queue_of("t").next_heartbeats(9)] == ["n1"]


async def test_a_vanished_partition_leaves_its_noted_alerts_and_its_readable_hosts(tmp_path):
    killed, heir = (Copy(tmp_path, [webhook("pager")], [HOT]) for _ in range(2))
    killed.feed(fresh("n1", temperature_celsius=90.0), fresh("n2", up=1))
    [snapshot] = snapshots_of(killed.partition.lead, 1)
    killed.partition.saved.put(Key(HOST, "pager", "n2"), snapshot.hosts["n2"])
    killed.partition.saved.put(Key(HOST, "pager", "n3"), b"{")
    heir.partition.inherit(killed.partition.saved)
    assert [key.name[:3] for key in heir.partition.saved.of_kind(DEPARTURE)] == ["n2/"]
    heir.feed(fresh("n2", up=1))
    assert heir.fleet.alerts() == killed.fleet.alerts() != []


async def test_an_idle_partition_saves_that_partitions_have_been_added(tmp_path):
    """Its next owner learns only from this which vanished partitions it must inherit."""
    copy = Copy(tmp_path, [webhook("pager")])
    copy.save()
    copy.shares[0].owned.context.partition_count = 7
    copy.partition.review()
    copy.save()
    [snapshot] = saved_sinks.snapshots_in(copy.partition.saved).values()
    assert snapshot.position.partition_count == 7


async def test_a_host_that_came_before_the_new_partition_count_is_saved_as_one_that_moves(tmp_path):
    def hosts_that_move_with(count):
        context.partition_count = count
        copy.partition.review()
        copy.save()
        copy.reload([webhook("pager")])  # This rebuilds the task from its encoded hosts.
        return copy.partition.lead.hosts.moving

    copy = Copy(tmp_path, [webhook("pager")])
    context = copy.shares[0].owned.context
    assert hosts_that_move_with(7) == set()
    copy.feed(beat("n0"))  # Its hash chooses this partition out of 4, and another out of 7.
    assert hosts_that_move_with(7) == set()
    copy.save()
    assert hosts_that_move_with(4) == set()
    assert hosts_that_move_with(7) == {"n0"}


async def test_a_note_at_the_checkpoints_own_offset_comes_before_the_next_message(tmp_path):
    silent = {"type": "threshold", "rules": [{"name": "silent", "absent": "2s"}]}
    killed, heir = (Copy(tmp_path, [webhook("pager")], [silent]) for _ in range(2))
    began_us, tags = now_us() - 60_000_000, fresh("n1").tags
    for copy in (killed, heir):
        copy.feed(Record("sample", began_us, tags, {"up": 1}))
    # The clock fires this alert, so its note has the offset that the task was at already.
    killed.partition.lead.positions["t"].note_answer(began_us // 1000 + 3000, len(killed.log))
    killed.partition.note_answers(killed.partition.lead)
    assert killed.take("pager") == ["firing"]
    for key, data in killed.partition.saved.of_kind(NOTE).items():
        heir.partition.saved.put(key, data)
    heir.partition.notes.load(["pager"])
    # After a gap this long, the heir cannot tell by itself that the host was silent.
    heir.feed(Record("sample", began_us + 20_000_000, tags, {"up": 1}))
    assert (heir.take("pager"), heir.fleet.alerts()) == (["firing", "recovered"], [])


async def test_a_nodes_silence_holds_back_a_copys_pages_until_it_ends(tmp_path, store):
    silence = Silence("s", now_us(), now_us() + 10**9, "repair", "operator", ("n1",), node="n1")
    copy = Copy(tmp_path, [webhook("pager"), store])
    copy.feed(silence.event(), agents_alert("n1", "a"), agents_alert("n2", "b"))
    assert (copy.take("pager"), copy.take("store").count("firing")) == (["firing"], 2)
    copy.reload([webhook("pager"), store])
    assert copy.take("pager") == []
    copy.feed(silence.end_event(now_us(), "was ended"))
    assert copy.take("pager") == ["firing"]


@pytest.mark.parametrize(("is_taken", "reason"), [(True, "removed"), (False, "recovered")])
async def test_a_copy_that_is_out_of_its_group_waits_before_it_resolves_its_own_alert(
    tmp_path, monkeypatch, is_taken, reason
):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(agent_alerts, "time", SimpleNamespace(monotonic=lambda: clock.now))
    copy = Copy(tmp_path, [webhook("pager")])
    alerts, [share] = copy.agent.pipeline.agent_alerts, copy.shares
    alerts.report("source_down", "t", "a partition has no leader")
    share.own_notes.review()
    alerts.recover("source_down", "t")
    assert copy.take("pager") == ["firing"]
    if is_taken:
        share.owned.assign(set())
        share.own_notes.review()
    clock.now += 60
    alerts.fire_due()
    assert copy.take("pager") == [reason]


async def test_a_departure_carries_the_resolutions_that_still_hold(tmp_path):
    copy = Copy(tmp_path, [webhook("pager")])
    over, relisted = agents_alert("n1", "over"), agents_alert("n1", "relisted")
    copy.feed(over, relisted)
    [older] = snapshots_of(copy.partition.lead, 1)
    copy.feed(beat("n1"), beat("n1", relisted))
    _, data = moves.departure_of("pager", "n1", older.hosts["n1"], copy.partition.history)
    resolutions = saved_forms.decode(data, saved_forms.SavedHost).resolutions
    assert [each.values["alert_id"] for each in resolutions] == ["over"]
