"""Alerts and windows carry on through filters, renames, restarts and a lost state.db."""

import json
import os
import shutil
import sqlite3
import time
from contextlib import closing
from dataclasses import replace

import pytest

from gpustream.cli.client import Client
from gpustream.config.model import SinkConfig
from gpustream.errors import GpustreamError
from gpustream.events import info_event
from gpustream.faults.catalog import fault_event
from gpustream.formats import jsonl
from gpustream.formats.jsonl_stream import StreamDecoder
from gpustream.records import Record
from gpustream.storage.database import Database
from gpustream.storage.spool.files import SpoolFiles
from tests.support.agent import Agent, gpustream, json_lines, write_pipeline
from tests.support.logs import append, xid
from tests.support.records import sample, tags, transform
from tests.support.scripted import Recorder, Script, make, refuse, running
from tests.support.waiting import until

HEALTH = "{type: health}"
ONLY_GPU_1 = "{type: filter, keep: {tags: {index: 1}}}"


@pytest.fixture(autouse=True)
def _short_waits(timings):
    timings.tick = 0.01
    timings.restored_state_warning = 0.05


def fault(code):
    return fault_event(time.time_ns() // 1000, tags(), "xid", str(code), {})


def agent_of(folder, yamls, *batches, ends=True, sink=None):
    sink = sink or Recorder(records=("alert",))
    transforms = [transform(one) for one in yamls]
    return make(Script(*batches, ends=ends), sink, transforms=transforms, state_dir=folder), sink


def story(*sinks):
    return [(r.tags["rule"], r.values.get("reason", "firing")) for s in sinks for r in s.records]


async def clear_all(agent):
    await agent.started.wait()
    await agent.operations.clear({one.values["alert_id"] for one in agent.pipeline.alerts()}, "ann")


async def test_an_alert_that_a_filter_hides_is_listed_kept_and_can_be_cleared(tmp_path):
    agent, first = agent_of(tmp_path, [HEALTH, ONLY_GPU_1], [fault(48)])
    await agent.run()
    agent, second = agent_of(
        tmp_path, [ONLY_GPU_1.replace("filter", "filter, name: a"), HEALTH, ONLY_GPU_1], ends=False
    )
    async with running(agent):
        await agent.started.wait()
        assert [one.tags["code"] for one in agent.pipeline.alerts()] == ["48"]
        assert agent.pipeline.alert_log.firing_for("sink") == [], (
            "Alertmanager must not be reminded of it"
        )
        await clear_all(agent)
        assert agent.pipeline.alerts() == []
    assert story(first, second) == []


@pytest.mark.parametrize("change", ["filter", "own filter", "min_severity"])
async def test_a_sink_that_got_a_firing_gets_its_resolution_whatever_has_changed(tmp_path, change):
    agent, first = agent_of(tmp_path, [HEALTH], [fault(63)])
    await agent.run()
    second = Recorder(
        records=("alert",),
        min_severity="critical" if change == "min_severity" else "info",
        transforms=[transform(ONLY_GPU_1)] * (change == "own filter"),
    )
    yamls = [HEALTH, *[ONLY_GPU_1] * (change == "filter")]
    async with running(agent := agent_of(tmp_path, yamls, ends=False, sink=second)[0]):
        await clear_all(agent)
    assert story(first, second) == [("xid", "firing"), ("xid", "cleared")]


async def test_an_alert_goes_on_when_health_is_renamed_at_a_restart_and_at_a_reload(tmp_path):
    agent, first = agent_of(tmp_path, [HEALTH], [fault(48)])
    await agent.run()
    agent, second = agent_of(tmp_path, ["{type: health, name: b}"], ends=False)
    async with running(agent):
        await agent.started.wait()
        agent.pipeline.reconfigure(
            replace(agent.pipeline.config, transforms=[transform("{type: health, name: c}")])
        )
    agent, third = agent_of(tmp_path, ["{type: health, name: c}"], [fault(48)])
    await agent.run()
    assert story(first, second, third) == [("xid", "firing")]
    assert [one.values["count"] for one in agent.pipeline.alerts()] == [2]


async def test_the_alert_of_a_sink_s_own_rule_goes_on_when_the_sink_is_renamed(tmp_path):
    def named(name):
        return Recorder(name, records=("alert",), transforms=[transform(HEALTH)])

    async with running(
        agent := agent_of(tmp_path, [], [fault(48)], ends=False, sink=named("a"))[0]
    ):
        await until(agent.pipeline.alerts)
        sink = named("b")
        agent.pipeline.reconfigure(
            replace(agent.pipeline.config, sinks=[SinkConfig(sink, sink.transforms)])
        )
        await clear_all(agent)
    assert story(sink) == [("xid", "cleared")]


def now_sample(watts):
    return Record("sample", time.time_ns() // 1000, tags(), {"power_watts": watts})


@pytest.mark.parametrize(
    "then", ["{type: aggregate, every: 3650d}", "{type: aggregate, name: b, every: 3000d}"]
)
async def test_a_window_carries_over_a_restart(tmp_path, then):
    sink = Recorder()
    for yaml, watts in (("{type: aggregate, every: 3650d}", 700.0), (then, 100.0)):
        await agent_of(tmp_path, [yaml], [now_sample(watts)], sink=sink)[0].run()
    assert sink.records == []
    await agent_of(tmp_path, [], sink=sink)[0].run()  # without the transform, it is given out
    assert [one.values for one in sink.records] == [{"power_watts": 400.0}]


@pytest.mark.parametrize("step", [-3, 3])
def test_a_small_step_of_the_clock_does_not_cut_a_window_in_two(step):
    news = info_event(0, "clock_step", tags(), "", {"step_us": step * 10**6})
    means = transform("{type: aggregate, every: 10s}")
    records = [sample(11, x=1.0), news, sample(12 + step, x=3.0), sample(21, x=9.0)]
    assert means.process(records) == [news, sample(20, x=2.0)]


def delete_rows(path):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("DELETE FROM state")


def spoil_a_row(path):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE state SET crc = 0 WHERE key = 'transform/health'")


SPOILERS = [
    os.unlink,
    lambda path: path.write_bytes(b""),
    lambda path: path.write_bytes(b"not a database" * 400),
    delete_rows,
    spoil_a_row,
]


@pytest.mark.parametrize("spoil", SPOILERS)
async def test_a_lost_state_is_restored_and_that_is_said_once(tmp_path, spoil):
    agent, first = agent_of(tmp_path, [HEALTH], [fault(48)])
    await agent.run()
    spoil(tmp_path / "state.db")
    agent, second = agent_of(tmp_path, [HEALTH], ends=False)
    async with running(agent):
        await until(lambda: len(second.records) == 2)
    assert story(second) == [("storage_down", "firing"), ("storage_down", "recovered")]
    assert "restored from backup.db" in second.records[0].values["message"]
    agent, third = agent_of(tmp_path, [HEALTH], ends=False)
    async with running(agent):
        await clear_all(agent)
    assert [one.values["alert_id"] for one in third.records] == [
        first.records[0].values["alert_id"]
    ]


async def test_a_run_that_never_saved_is_no_loss(tmp_path):
    (database := Database(tmp_path)).open()
    database.close()
    agent, sink = agent_of(tmp_path, [HEALTH])
    await agent.run()
    assert sink.records == []


async def test_an_alert_is_synced_before_it_is_sent(tmp_path, monkeypatch, timings):
    def noting(kind, method, word):
        real = getattr(kind, method)
        monkeypatch.setattr(kind, method, lambda *given: (steps.append(word), real(*given))[1])

    async def note(records):
        steps.append("send")

    steps, sink = [], Recorder(trouble=note, records=("alert",))
    timings.alert_waits_for_disk = 60
    async with running(agent := agent_of(tmp_path, [HEALTH], ends=False, sink=sink)[0]):
        await until(lambda: (tmp_path / "backup.db").exists())
        noting(SpoolFiles, "write", "write file")
        noting(SpoolFiles, "sync", "sync file")
        noting(Database, "write", "commit")
        noting(Database, "sync", "sync commit")
        await agent.pipeline.config.sources[0].push(fault(48))
        await until(lambda: sink.records)
    expected = ["write file", "sync file", "commit", "sync commit", "commit", "send"]
    assert steps[steps.index("write file") :][:6] == expected


@pytest.fixture
def monitor(tmp_path):
    """Writes a pipeline that follows a log with an Xid 79, and returns its path."""
    (log := tmp_path / "kern.log").touch()

    def write(folder, start="start", **more):
        (tmp_path / folder).mkdir(exist_ok=True)
        sources = [{"type": "kernel_log", "path": log, "from": start, **more.pop("source", {})}]
        sinks = [{"type": "stdout", "records": ["alert"]}]
        parts = {"sources": sources, "transforms": [{"type": "health"}], "sinks": sinks}
        return write_pipeline(tmp_path / folder, **parts, **more)

    append(log, f"{time.strftime('%Y-%m-%dT%H:%M:%S%z')} {os.uname().nodename} kernel: {xid(79)}")
    return write


def has_read_the_log():
    try:
        spots = Client(None).ask("/v1/alerts")["blind"]
    except GpustreamError:
        return False
    return not any("it is starting" in spot or "still reading" in spot for spot in spots)


def alerts_of_a_run(path):
    agent = Agent(path)
    try:
        agent.wait_for(has_read_the_log)
    finally:
        status = agent.stop()
    assert status == 0, agent.log
    return [(one["tags"]["rule"], one["values"]["state"]) for one in agent.records()]


def test_another_file_of_the_same_name_is_refused_and_one_that_has_moved_is_not(monitor):
    prod, trial = monitor("prod"), monitor("try")
    assert alerts_of_a_run(prod) == [("xid", "firing")]
    refused = gpustream("run", trial)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert f"belongs to {prod}" in refused.stderr
    assert "its own `state_dir`" in gpustream("validate", trial).stderr
    prod.unlink()
    assert alerts_of_a_run(trial) == []


def test_state_follows_a_file_and_a_pipeline_that_are_renamed(monitor):
    path = monitor("prod")
    assert alerts_of_a_run(path) == [("xid", "firing")]
    assert alerts_of_a_run(monitor("prod", name="named")) == []
    assert alerts_of_a_run(monitor("prod")) == []
    path = path.rename(path.with_name("node.yaml"))
    assert alerts_of_a_run(path) == []
    copy = shutil.copy(path, path.with_name("copy.yaml"))
    assert alerts_of_a_run(copy) == [("xid", "firing")], "a copy is a pipeline of its own"


def test_a_renamed_log_is_not_read_again(monitor, start):
    alerts_of_a_run(monitor("prod"))
    agent = start(command=("run", monitor("prod", source={"name": "log"})))
    agent.wait_for(lambda: gpustream("alerts", "--json").stdout)
    agent.wait_for(lambda: "still reading" not in gpustream("status").stdout)
    assert json_lines(gpustream("alerts", "--json").stdout)[0]["values"]["count"] == 1


def test_with_no_backup_the_loss_pages_and_the_fault_is_found_again(monitor, tmp_path):
    assert alerts_of_a_run(monitor("prod", state_dir="state")) == [("xid", "firing")]
    for path in tmp_path.glob("prod/state/*.db"):
        path.unlink()
    found = alerts_of_a_run(monitor("prod", start="end", state_dir="state"))
    assert sorted(found) == [("records_lost", "firing"), ("xid", "firing")]


@pytest.mark.parametrize("match", ["keep: {tags: {user: ann}}", "drop: {tags: {user: bob}}"])
async def test_a_sink_for_one_user_does_not_hear_of_the_jobs_of_others(match):
    def start_of(user):
        own = {"host": "n1", "entity": "job", "id": user, "job_id": user, "user": user}
        return info_event(time.time_ns() // 1000, "job_start", own, "", {"origin": "command"})

    sink = Recorder(transforms=[transform(f"{{type: filter, {match}}}")])
    await make(Script([start_of("ann"), start_of("bob")]), sink).run()
    assert [one.tags["user"] for one in sink.records] == ["ann"]


async def test_rules_that_a_filter_keeps_every_gpu_from_are_blind():
    for gpus, is_blind in (([0], True), ([0, 1], False)):
        agent, _ = agent_of(None, [ONLY_GPU_1, HEALTH], [sample(0, gpu, up=1) for gpu in gpus])
        await agent.run()
        assert any("lets no GPU" in spot for spot in agent.operations.blind_spots()) == is_blind


async def test_a_reload_does_not_hide_that_a_filter_blinds_the_rules():
    agent, _ = agent_of(None, [ONLY_GPU_1, HEALTH], [sample(0, 0, up=1)], ends=False)
    async with running(agent):
        before = await until(lambda: [s for s in agent.operations.blind_spots() if "filter" in s])
        same = [transform(ONLY_GPU_1), transform(HEALTH)]
        agent.pipeline.reconfigure(replace(agent.pipeline.config, transforms=same))
        assert before[0] in agent.operations.blind_spots()


async def test_a_sink_that_takes_over_a_queue_gets_dicts_as_values():
    decoder, line = StreamDecoder(1000, {}), jsonl.encode(sample(0, up=1))
    old, new = Recorder(trouble=refuse, flush_interval=0), Recorder(flush_interval=0)
    old.takes_compact = True
    agent = make(Script([compact := decoder.decode(line)], live=False, ends=False), old)
    assert not isinstance(compact.values, dict)
    async with running(agent):
        await until(lambda: "write" in old.calls)
        agent.pipeline.reconfigure(replace(agent.pipeline.config, sinks=[SinkConfig(new, [])]))
        [record] = await until(lambda: new.records)
    assert (type(record.values), record.values) == (dict, {"up": 1})


async def test_an_auxiliary_plugin_source_does_not_keep_a_run_going():
    extra, sink = Script(ends=False, name="extra"), Recorder()
    extra.is_auxiliary = True
    await make([Script([sample(0, up=1)], live=False), extra], sink).run()
    assert len(sink.records) == 1


async def test_alerts_follow_rules_that_move_between_transforms(tmp_path):
    def rules(*codes):
        template = "{{type: threshold, name: t{}, rules: [{{name: r{}, event: xid, codes: [{}]}}]}}"
        return [template.format(place, code, code) for place, code in enumerate(codes)]

    await agent_of(tmp_path, rules(48, 74), [fault(48), fault(74)])[0].run()
    agent, sink = agent_of(tmp_path, rules(74, 48))
    await agent.run()
    assert (sink.records, len(agent.pipeline.alerts())) == ([], 2)


def test_a_rename_with_an_edit_keeps_the_state_or_pages(monitor):
    def rename_and_edit(path, name, change):
        pipeline = json.loads(path.read_text())
        change(pipeline["sinks"])
        path.unlink()
        (path := path.with_name(name)).write_text(json.dumps(pipeline))
        return path

    path = monitor("prod")
    alerts_of_a_run(path)
    path = rename_and_edit(path, "b.yaml", lambda own: own.append({"type": "file", "path": "out"}))
    assert alerts_of_a_run(path) == []
    path = rename_and_edit(path, "c.yaml", lambda own: own.pop())
    assert ("records_lost", "firing") in alerts_of_a_run(path)
