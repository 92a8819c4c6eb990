"""Checks the systemd unit, the dashboard, the Compose file and the DaemonSet's pipeline."""

import json
import socket
import subprocess

import pytest
import yaml

from tests.support import prerequisites
from tests.support.agent import gpustream
from tests.support.prerequisites import ROOT
from tests.support.scraping import Endpoint
from tests.support.servers import unique_name
from tests.support.waiting import PATIENCE


@pytest.mark.parametrize("name", ["gpustream", "gpustream-server"])
def test_systemd_finds_nothing_to_say_of_the_unit(name):
    unit = ROOT / f"deploy/systemd/{name}.service"
    command = [prerequisites.program("systemd-analyze"), "verify", unit]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "gpustream" not in done.stderr, done.stderr


def test_it_tells_systemd_that_it_is_ready_alive_and_stopping(start, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("\0" + (name := unique_name()))
        manager.settimeout(PATIENCE)
        monkeypatch.setenv("NOTIFY_SOCKET", "@" + name)
        monkeypatch.setenv("WATCHDOG_USEC", "600000")
        agent = start(sources=[{"type": "simulated"}], sinks=[{"type": "stdout"}])
        assert [manager.recv(99) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
        agent.process.terminate()
        assert set(iter(lambda: manager.recv(99), b"STOPPING=1")) == {b"WATCHDOG=1"}
        assert agent.finish() == 0


def test_every_query_of_the_dashboard_finds_what_an_agent_wrote(influxd, start):
    faults = [{"gpu": 0, "xid": 48}, {"gpu": 2, "lost": "1h"}]
    gpus = {"type": "simulated", "count": 3, "values": {"power_watts": 350}, "faults": faults}
    sink = {"type": "influxdb", "url": influxd.url, "database": (database := unique_name())}
    rules = [{"type": "health"}, {"type": "jobs"}]
    agent = start(host="n1", sources=[gpus | {"interval": "200ms"}], transforms=rules, sinks=[sink])
    agent.wait_for(lambda: influxd.query("SELECT up FROM gpu", database))
    for command in (["start", "7", "--user", "ada"], ["stop", "7"]):
        assert gpustream("job", *command).returncode == 0

    def values(query):
        variables = {"$timeFilter": "time > now() - 5m", "$__interval": "1s", "$host": "(n1|n2)"}
        for name, text in variables.items():
            query = query.replace(name, text)
        rows = influxd.query(query, database)
        return [
            [value for key, value in row.items() if key != "time"] for row in rows if len(row) > 1
        ]

    dashboard = json.loads((ROOT / "deploy/grafana/dashboards/gpus.json").read_text())
    queries = {panel["title"]: panel["targets"][0]["query"] for panel in dashboard["panels"]}
    agent.wait_for(lambda: all(map(values, queries.values())))
    assert values(dashboard["templating"]["list"][1]["query"]) == [["host", "n1"]]
    figures = [values(queries[title]) for title in ("GPUs up", "GPUs down", "Power, last minute")]
    assert figures == [[[2]], [[1]], [[700]]]
    assert values(queries["Jobs that have ended"])[0][:4] == ["7", "ada", "n1", 3]


def test_compose_mounts_what_there_is():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    mounts = dict(mount.split(":")[1::-1] for mount in services["grafana"]["volumes"])
    provider = ROOT / mounts["/etc/grafana/provisioning"] / "dashboards/gpustream.yaml"
    folder = yaml.safe_load(provider.read_text())["providers"][0]["options"]["path"]
    assert (ROOT / mounts[folder] / "gpus.json").exists()


def test_the_daemonset_keeps_the_hosts_processes_off_its_open_port(start):
    objects = yaml.safe_load_all((ROOT / "deploy/kubernetes/gpustream.yaml").read_text())
    [shipped] = [yaml.safe_load(item["data"]["node.yaml"]) for item in objects if "data" in item]
    [sink] = [sink for sink in shipped["sinks"] if sink["type"] == "prometheus"]
    end, source = Endpoint(), shipped["sources"][0] | {"type": "simulated"}
    agent = start(sources=[source], sinks=[sink | {"listen": end.address}, {"type": "stdout"}])
    agent.wait_for(lambda: any("process_name" in record["tags"] for record in agent.records()))
    assert "process_name" not in agent.wait_for(lambda: "power" in (text := end.text()) and text)
