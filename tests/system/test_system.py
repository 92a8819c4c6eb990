"""Tests that are slow or need root: `make test-system`."""

import os

import pytest

from tests.support.agent import gpustream
from tests.support.logs import append, xid
from tests.support.servers import free_port
from tests.support.status import figures
from tests.system import chaos
from tests.system.disks import SmallDisk
from tests.system.faults import Faults


@pytest.mark.timeout(900)
def test_a_short_round_of_chaos(tmp_path):
    chaos.run(tmp_path, len(Faults.KINDS), seed=0)


@pytest.fixture
def disk(tmp_path):
    with SmallDisk(tmp_path / "state", 8) as disk:
        if not disk.is_real:
            pytest.skip("mounting a file system needs root")
        yield disk


def monitor(start, tmp_path, url, count=2):
    (log := tmp_path / "kern.log").touch()
    return log, start(
        state_dir="state",
        sources=[
            {"type": "simulated", "count": count, "interval": "100ms"},
            {"type": "kernel_log", "path": log, "from": "start"},
        ],
        transforms=[{"type": "health"}],
        sinks=[
            {"type": "influxdb", "url": url, "database": "small"},
            {"type": "stdout", "records": ["alert"]},
        ],
    )


def story(agent):
    return [(alert["tags"]["rule"], alert["values"]["state"]) for alert in agent.records("alert")]


def test_a_spool_that_fills_its_disk_leaves_room_for_alerts_and_drains(
    disk, start, tmp_path, influxd
):
    log, agent = monitor(start, tmp_path, f"http://127.0.0.1:{free_port()}", count=200)
    agent.wait_for(lambda: story(agent) == [("storage_down", "firing")])
    append(log, xid(48))
    agent.wait_for(lambda: len(story(agent)) == 2)
    agent.process.kill()
    agent.process.wait()
    _, agent = monitor(start, tmp_path, influxd.url)
    agent.wait_for(lambda: ("storage_down", "resolved") in story(agent))
    agent.wait_for(lambda: influxd.query("SELECT * FROM gpu_alert WHERE code = '48'", "small"))
    agent.wait_for(lambda: os.statvfs(disk.folder).f_bfree > os.statvfs(disk.folder).f_blocks / 2)


def test_a_disk_that_is_read_only_at_the_start(disk, start, tmp_path, influxd):
    log, agent = monitor(start, tmp_path, f"http://127.0.0.1:{free_port()}")
    append(log, xid(74))
    agent.wait_for(lambda: story(agent))
    agent.stop()
    disk.remount("ro")
    log.write_text("")
    _, agent = monitor(start, tmp_path, influxd.url)
    agent.wait_for(lambda: story(agent) == [("storage_down", "firing")])
    assert "Read-only file system" in agent.log
    assert gpustream("alerts", "--check", "--severity", "critical").returncode == 1
    disk.remount("rw")
    agent.wait_for(lambda: story(agent)[-1] == ("storage_down", "resolved"))
    assert gpustream("alerts", "--check", "--severity", "critical").returncode == 3
    agent.wait_for(lambda: influxd.query("SELECT * FROM gpu_alert WHERE code = '74'", "small"))
    assert figures()["influxdb"]["records_dropped"] == 0
