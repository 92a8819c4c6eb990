"""Measures the cluster's server: with many nodes, with a long history, and for its delay."""

import asyncio
import contextlib
import os
import random
import sqlite3
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.figure import Figure
from benchmarks.processes import cpu_seconds, peak_bytes, running
from gpustream.formats import jsonl
from gpustream.node import now_us
from gpustream.server.store import history, jobs
from tests.support.agent import Agent, write_pipeline
from tests.support.browser import chromium
from tests.support.cluster_server import DAY_US, ClusterServer, beat, ending, fault, job, reading
from tests.support.waiting import eventually

NODES, GPUS, _HEARTBEAT_SECONDS = 12_500, 8, 30
# This runs the real server, but gives each new GPU the readings that an hour would have left.
_WITH_AN_HOUR_OF_READINGS = """
import time
from gpustream.cli.main import main
from gpustream.server.readings import Readings
hour = Readings()
for seconds in range(3600, 0, -30):
    hour.add(int(time.time()) - seconds, {"power_watts": 600})
def begin(readings):
    readings._data = bytearray(hour._data)
Readings.__init__ = begin
main()
"""


def _name(number):
    return f"n{number:05}"


def _heartbeat(host):
    tags = {"job_id": "JOB", "user": "someone", "scheduler": "slurm"}
    return beat(host, gpus=GPUS, samples=[reading(host, index, tags) for index in range(GPUS)])


def _keep_to_one_core(pid):
    for thread in psutil.Process(pid).threads():
        os.sched_setaffinity(thread.id, {max(os.sched_getaffinity(0))})


async def _post(port, body):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = b"POST /v1/records HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    writer.write(head % len(body) + body)
    answer = await reader.readuntil(b"}")
    writer.close()
    assert b'"rejected":[]' in answer, answer


async def _one_round(port, start_us, job_parity=None):
    """Have each node post a heartbeat on a new connection, and every other one a job's record."""
    template, started = jsonl.encode_lines([_heartbeat("HOST")]), time.monotonic()
    async with asyncio.TaskGroup() as posts:
        for number in range(NODES):
            await asyncio.sleep(started + number / NODES * _HEARTBEAT_SECONDS - time.monotonic())
            host = _name(number)
            body = template.replace(b"HOST", host.encode()).replace(b"JOB", b"%d" % (number // 4))
            posts.create_task(_post(port, body))
            if number % 2 == job_parity:
                seconds = (now_us() - start_us) / 1e6
                record = job(host, str(number // 4), start_us, seconds, "running", GPUS)
                posts.create_task(_post(port, jsonl.encode_lines([record])))


def measure_nodes():
    """Post the heartbeats of 12,500 nodes with 8 GPUs each, over HTTP, to a server on one core.

    The first round, in which the server meets the nodes, is not counted. Every four nodes run one
    job, whose GPUs the server compares. In the last rounds each node also reports that job's totals
    once a minute. Each GPU starts with an hour of readings.
    """
    with tempfile.TemporaryDirectory() as scratch:
        server = ClusterServer(Path(scratch, "server"), [{"type": "file", "path": "alerts.jsonl"}])
        command = sys.executable, "-c", _WITH_AN_HOUR_OF_READINGS, "run", server.pipeline
        with running(*command, "--log-level", "warning") as process:
            eventually(lambda: _answers(server))
            _keep_to_one_core(process.pid)
            start_us = now_us()

            def share_of_core(*job_parities):
                cpu, started = cpu_seconds([process]), time.monotonic()
                for parity in job_parities:
                    asyncio.run(_one_round(server.port, start_us, parity))
                return (cpu_seconds([process]) - cpu) / (time.monotonic() - started)

            share_of_core(None)
            share = share_of_core(None, None)
            yield Figure("CPU for 12,500 nodes", f"{share:.0%} of a core", "Under 50%", share < 0.5)
            share = share_of_core(0, 1)
            yield Figure("The same with a job on each", f"{share:.0%} of a core")
            assert set(server.statuses().values()) == {"ok"}
            yield _slowest("The slowest view of those nodes", _timings(server, _OF_THE_PRESENT))
            size = peak_bytes(process)
            yield Figure("Peak memory", f"{size >> 20} MiB", "Under 1 GiB", size < 1 << 30)


_OF_THE_PRESENT = ["/", "/?colour=power", "/node?host=n00001", "nodes", "alerts --check", "top"]
_OF_THE_PAST = [
    *("/", "/history", "/history?q=xid+79", "/history?q=nothing", "/history?host=n00007&q=48"),
    *("/history?since=200d&until=199d", "/history?since=300d&host=n00007", "/jobs"),
    *("/jobs?user=user7", "/job?id=777", "/node?host=n00007", "/gpu?serial=S-n00007-3"),
    *("/offenders", "/offenders?by=serial", "/usage", "/usage?since=365d", "/silences"),
    *("alerts", "alerts --history", "alerts --since 12h", "alerts --history --host n00007"),
    *("nodes --needs-action", "offenders", "offenders --by serial --until 100d", "job list"),
    *("job show 777", "usage", "usage --by account --since 200d --until 100d"),
]


def store_history(path, count, hosts=2000):
    """Add this many alerts and as many jobs, spread over 399 days, to a server's database."""
    rng, first_us = random.Random(1), now_us() - 399 * DAY_US
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute("PRAGMA cache_size = -1000000")
        for number in range(count):
            time_us = first_us + number * 398 * DAY_US // count
            host, code = _name(rng.randrange(hosts)), rng.choice(["48", "63", "74", "79", "94"])
            alert = fault(host, rng.randrange(GPUS), code, time_us)
            history.add_firing(db, alert, alert.tags["serial"], time_us)
            history.add_resolution(db, ending(alert, time_us=time_us + 600_000_000), False)
            user = rng.randrange(300)
            owner = {"user": f"user{user}", "account": f"account{user % 30}"}
            jobs.add(
                db, job(host, str(number), time_us, rng.uniform(60, 40_000), tags=owner), time_us
            )


def measure_history(count=1_000_000):
    """Time each page and command, with a million alerts and a million jobs of 2,000 nodes stored.

    The server has one core. A command's time includes the start of Python. Each time is the median
    of three, and the database is in the page cache.
    """
    with tempfile.TemporaryDirectory() as scratch:
        server = ClusterServer(Path(scratch, "server")).start()
        server.agent.stop()
        store_history(path := server.folder / "state/cluster.db", count)
        try:
            _keep_to_one_core(server.start().agent.process.pid)
            server.send(*(_heartbeat(_name(number)) for number in range(2000)))
            timings = _timings(server, _OF_THE_PAST)
        finally:
            server.kill()
        for kind, is_page in (("page", True), ("command", False)):
            of_kind = {
                name: each for name, each in timings.items() if name.startswith("/") == is_page
            }
            yield _slowest(f"The slowest {kind}, with a million alerts and jobs", of_kind)
        yield Figure("Size of that database", f"{path.stat().st_size / 2**30:.1f} GiB")


def measure_delay(faults=20):
    """Append Xids to a real agent's kernel log, and time each until Chromium shows its alert."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        chromium() as browser,
        contextlib.ExitStack() as stack,
    ):
        server = ClusterServer(Path(scratch, "server")).start()
        stack.callback(server.kill)
        (log := Path(scratch, "kern.log")).touch()
        pipeline = write_pipeline(
            Path(scratch),
            state_dir="state",
            sources=[{"type": "simulated"}, {"type": "kernel_log", "path": log}],
            transforms=[{"type": "health"}],
            sinks=[{"type": "server", "url": server.url}],
        )
        stack.callback((agent := Agent(pipeline)).stop)
        agent.wait_for(server.statuses)
        (page := browser.new_page()).goto(server.url)
        delays = []
        for number in range(faults):
            time.sleep(random.uniform(1, 2))
            started = time.monotonic()
            with log.open("a") as file:
                file.write(f"NVRM: Xid (PCI:0000:{0xC0 + number:x}:00): 74, pid=1, NVLink: fatal\n")
            shown = (
                f"document.querySelector('#firing')?.textContent.includes('{0xC0 + number:x}:00')"
            )
            while not page.evaluate(shown):
                assert time.monotonic() - started < 30
                time.sleep(0.01)
            delays.append(time.monotonic() - started)
    value = f"{statistics.median(delays):.2f} s; at most {max(delays):.2f} s"
    yield Figure("From a log line on a node to the open page", value, "Under 1 s", max(delays) < 1)


def _answers(server):
    with contextlib.suppress(OSError):
        return server.request("/health").status == 200


def _timings(server, views):
    """Return the seconds that each page or command takes."""

    def once(view):
        started = time.monotonic()
        if view.startswith("/"):
            assert server.request(view).status == 200, view
        else:
            assert server.command(*view.split()).stdout, view
        return time.monotonic() - started

    return {view: statistics.median(once(view) for _ in range(3)) for view in views}


def _slowest(measures, timings):
    view = max(timings, key=timings.get)
    return Figure(measures, f"{timings[view]:.2f} s, for `{view}`", "Under 1 s", timings[view] < 1)
