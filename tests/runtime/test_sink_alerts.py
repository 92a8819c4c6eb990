"""`sink_down` and `records_lost`, and what a failing sink does to `status` and the exit status."""

import os
import socket
from pathlib import Path

import anyio
import pytest

from gpustream import GpustreamError, plugin
from gpustream.backoff import Backoff
from gpustream.sinks.base import BufferOptions
from gpustream.sinks.file import File, FileOptions
from gpustream.sinks.webhook.sink import Webhook, WebhookOptions
from tests.support.agent import gpustream, write_pipeline
from tests.support.receiver import Receiver
from tests.support.records import alert, sample, transform, write_recording
from tests.support.scripted import Recorder, Script, make, refuse, running, stall
from tests.support.servers import free_port
from tests.support.status import figures
from tests.support.waiting import until

SIMULATED = {"type": "simulated", "count": 2, "interval": "200ms"}


@pytest.fixture(autouse=True)
def _short_waits(timings):
    timings.tick = 0.01
    timings.drain = 0.05
    timings.sink_backoff = Backoff(0.01, 0.01)
    timings.sink_down_after = 0.05
    timings.sink_stall = 0.05


def pager():
    return Recorder("pager", records=("alert",))


def story(sink, rule):
    own = (one for one in sink.records if one.tags.get("rule") == rule)
    return [(one.tags["id"], one.values.get("reason", "firing")) for one in own]


async def reject(records):
    raise plugin.Rejected("field type conflict")


@pytest.mark.parametrize(("trouble", "said"), [(refuse, "nobody there"), (stall, "been waiting")])
async def test_a_sink_that_fails_or_stands_still_pages_through_the_others(trouble, said):
    freed = anyio.Event()

    async def until_freed(records):
        if not freed.is_set():
            await (freed.wait() if trouble is stall else trouble(records))

    store, other = Recorder("store", until_freed, flush_interval=0, timeout=None), pager()
    async with running(make(Script([sample(0, up=1)], ends=False), store, other)):
        await until(lambda: story(other, "sink_down"))
        freed.set()
        await until(
            lambda: story(other, "sink_down") == [("store", "firing"), ("store", "recovered")]
        )
    assert said in other.records[0].values["message"]


async def test_a_restart_does_not_end_the_alert_of_a_sink_that_is_still_down(tmp_path):
    def run(other):
        store = Recorder("store", refuse, flush_interval=0)
        return make(Script([sample(0, up=1)], ends=False), store, other, state_dir=tmp_path), store

    async with running(run(first := pager())[0]):
        await until(lambda: first.records)
    agent, store = run(second := pager())
    async with running(agent):
        await until(lambda: store.calls.count("write") > 10)
    await make(Script(), third := pager(), state_dir=tmp_path).run()
    stories = [story(one, "sink_down") for one in (first, second, third)]
    assert stories == [[("store", "firing")], [], [("store", "removed")]]


async def test_a_view_that_fails_has_a_row_and_pages():
    class Broken(plugin.View):
        async def serve(self, current):
            raise OSError("no server")

    view, other = Broken(plugin.ViewOptions(name="view")), pager()
    async with running(make(Script(ends=False), view, other)) as agent:
        await until(lambda: story(other, "sink_down") == [("view", "firing")])
        [row] = [
            one.values
            for one in agent.operations.status_report()["samples"]
            if one.tags["id"] == "view"
        ]
    assert (row["failing"], row["last_error"]) == (1, "OSError: no server")


@pytest.mark.parametrize(
    ("trouble", "cause"), [(refuse, "its queue is full"), (reject, "field type conflict")]
)
async def test_losses_are_one_alert_whose_resolution_has_them_all(trouble, cause, timings):
    options = {"buffer": BufferOptions(max_size=2048), "records": ("sample",), "flush_interval": 0}
    source, other = Script(ends=False), pager()
    async with running(make(source, Recorder("store", trouble, **options), other)) as agent:
        await agent.started.wait()
        for second in range(60):
            await source.push(sample(second, up=1))
            await anyio.sleep(0.001)
        await until(lambda: story(other, "records_lost"))
        await until(lambda: trouble is refuse or not agent.counts()["store"].queued)
        timings.records_lost_quiet = 0.02
        await until(lambda: len(story(other, "records_lost")) == 2)
    firing, ended = (one for one in other.records if one.tags["rule"] == "records_lost")
    assert cause in firing.values["message"]
    assert (ended.values["reason"], ended.values["count"]) == (
        "quiet",
        agent.counts()["store"].lost,
    )


async def test_what_a_stop_has_lost_is_announced_once_by_the_next_run(tmp_path):
    async def run(*batches):
        store = Recorder("store", refuse, buffer=BufferOptions(type="memory"), records=("sample",))
        agent = make(Script(*batches, ends=False), store, other := pager(), state_dir=tmp_path)
        async with running(agent):
            await until(lambda: agent.started.is_set() and (not batches or store.calls[1:]))
            agent.monitor.review()
            ids = {one.values["alert_id"] for one in agent.pipeline.alerts()}
            await agent.operations.clear(ids, "ann")
        return [
            one.values.get("count") for one in other.records if one.tags["rule"] == "records_lost"
        ]

    assert [await run([sample(0, up=1), sample(1, up=1)]), await run(), await run()] == [
        [],
        [2, 2],
        [],
    ]


async def test_the_backlog_of_a_sink_that_has_gone_is_announced(tmp_path):
    async with running(
        make(Script([alert(0)], ends=False), old := Recorder("old", refuse), state_dir=tmp_path)
    ):
        await until(lambda: "write" in old.calls)
    async with running(make(Script(ends=False), other := pager(), state_dir=tmp_path)):
        await until(lambda: story(other, "records_lost") == [("old", "firing")])
    assert "give a sink that name" in other.records[-1].values["message"]


async def test_samples_that_are_too_late_for_their_window_are_announced():
    source = Script([sample(100, up=1), sample(1, up=1)], ends=False)
    means = [transform("{type: aggregate, every: 10s}")]
    async with running(make(source, other := pager(), transforms=means)):
        await until(lambda: story(other, "records_lost") == [("transform/aggregate", "firing")])


def test_an_idle_pager_is_pinged_and_its_outage_drains_no_node(start):
    with Receiver() as alive:
        agent = start(
            sources=[SIMULATED],
            transforms=[{"type": "health", "rules": {"sink_down": {"for": "100ms"}}}],
            sinks=[
                {"type": "webhook", "name": "dead", "url": f"http://127.0.0.1:{free_port()}"}
                | {"min_severity": "critical"},
                {"type": "webhook", "name": "alive", "url": f"{alive.url}/hook"},
            ],
        )
        [page] = agent.wait_for(lambda: alive.bodies)
        assert set(alive.pings) == {"/"}, "a request for the hook's own path might set it off"
        assert (page["tags"]["rule"], page["tags"]["id"]) == ("sink_down", "dead")
        assert [figures()[name]["failing"] for name in ("dead", "alive")] == [1, 0]
        agent.wait_for(lambda: gpustream("alerts", "--check").returncode == 0)
        assert gpustream("alerts", "--check").stdout.endswith("; the sink dead is failing\n")
        assert gpustream("alerts", "--check", "--rule", "sink_down").returncode == 3


def test_a_blocked_stdout_is_failing(start):
    reader, writer = os.pipe()
    agent = start(sources=[SIMULATED | {"count": 64}], sinks=[{"type": "stdout"}], stdout=writer)
    agent.wait_for(lambda: figures().get("stdout", {}).get("failing"))
    os.close(reader)
    os.close(writer)
    assert agent.finish() == 0


def test_a_run_that_ends_by_itself_without_its_file_exits_1_and_the_next_writes_it(tmp_path):
    def run(path):
        sink = {"type": "file", "path": path}
        return gpustream(
            "run", write_pipeline(tmp_path, sources=[SIMULATED], sinks=[sink]), "--for", "500ms"
        )

    failed = run("/dev/full")
    assert (failed.returncode, "the sink file did not get" in failed.stderr) == (1, True)
    unsent = int(failed.stderr.rpartition("did not get ")[2].split()[0])
    assert run(tmp_path / "out").returncode == 0
    assert len((tmp_path / "out").read_text().splitlines()) > unsent + 2


def test_a_replay_that_skips_lines_exits_1_and_adds_no_alert(tmp_path):
    path = write_recording(tmp_path / "in.jsonl", [sample(0, up=1)])
    path.write_text("not json\n" * 6 + path.read_text())
    sources = [{"type": "replay", "path": path}]
    done = gpustream("run", write_pipeline(tmp_path, sources=sources, sinks=[{"type": "stdout"}]))
    assert (done.returncode, done.stdout.count("\n")) == (1, 1)
    assert "source/replay skipped 6 records" in done.stderr


async def test_rules_that_fail_on_a_batch_page_and_are_blind(monkeypatch):
    health = transform("{type: health}")
    monkeypatch.setattr(health, "_on_sample", lambda sample: 1 / 0)
    agent = make(Script([sample(0, up=1)], ends=False), other := pager(), transforms=[health])
    async with running(agent):
        await until(lambda: story(other, "records_lost") == [("transform/health", "firing")])
        assert "its rules have not seen them" in agent.operations.blind_spots()[0]


async def test_a_sink_that_rejects_the_alert_too_does_not_raise_it_again(timings):
    timings.records_lost_quiet = 0.02
    store, other = Recorder("store", reject, flush_interval=0), pager()
    async with running(make(Script([sample(0, up=1)], ends=False), store, other)) as agent:
        await until(lambda: agent.counts()["store"].rejected == 3)
    assert story(other, "records_lost") == [("store", "firing"), ("store", "quiet")]


async def test_a_webhook_that_ignores_pings_is_not_failing():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = plugin.Secret(f"http://127.0.0.1:{silent.getsockname()[1]}/hook")
        sink = Webhook(WebhookOptions(name="hook", url=url, timeout=0.5))
        await sink.ping()
    with pytest.raises(plugin.Unavailable):
        await sink.ping()
    await sink.close()


async def test_a_pager_that_keeps_failing_and_recovering_is_held_as_one_critical_alert():
    flaky, other, source = Recorder("flaky", records=("alert",)), pager(), Script(ends=False)
    async with running(make(source, flaky, other)) as agent:
        await agent.started.wait()
        route = agent.pipeline.sinks.running[0]
        for number in range(4):
            flaky.trouble = refuse
            await source.push(alert(number, alert_id=f"a{number}"))
            await until(lambda: route.problem() and agent.pipeline.agent_alerts.alerts())
            flaky.trouble = None
            await until(lambda: not agent.counts()["flaky"].queued)
            agent.monitor.review()
        [held] = agent.pipeline.agent_alerts.alerts()
        await agent.operations.clear({held.values["alert_id"]}, "ann")
    reasons = [reason for _, reason in story(other, "sink_down")]
    assert reasons == ["firing", "recovered", "firing", "cleared"]
    assert held.tags["severity"] == "critical"
    assert "keeps failing and recovering" in held.values["message"]


async def test_a_sink_that_cannot_keep_up_pages(timings):
    timings.sink_backlog_check = 0.03
    timings.sink_stall = 3600
    slow = Recorder("slow", lambda records: anyio.sleep(0.02), flush_interval=0)
    slow.most_at_once, source, other = 1, Script(ends=False), pager()
    async with running(make(source, slow, other)) as agent:
        await agent.started.wait()
        while not other.records:
            await source.push(*[sample(0, gpu, up=1) for gpu in range(20)])
            await anyio.sleep(0.005)
    assert "more slowly than they come" in other.records[0].values["message"]


async def test_a_replay_into_a_file_that_cannot_be_written_ends():
    full = File(FileOptions(name="full", path=Path("/dev/full")))
    await (agent := make(Script([sample(0, up=1)], live=False), full)).run()
    with pytest.raises(GpustreamError, match="the sink full did not get 1 record"):
        agent.require_nothing_lost()
