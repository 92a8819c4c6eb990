"""Runs the real server in a process of its own, and makes the records that agents would send."""

import contextlib
import http.client
import json
import signal

from gpustream.alerts.record import resolution
from gpustream.formats import heartbeat, jsonl
from gpustream.node import now_us
from gpustream.records import SEVERITIES, Record
from tests.support.agent import Agent, gpustream, json_lines, write_pipeline
from tests.support.servers import free_port, unique_name

SERVER_VARIABLES = ("GPUSTREAM_SERVER", "GPUSTREAM_TOKEN", "GPUSTREAM_AGENT_TOKEN", "GPUSTREAM_CA")
HOUR_US = 3_600_000_000
DAY_US = 24 * HOUR_US


class ClusterServer:
    def __init__(self, folder, sinks=(), **options):
        folder.mkdir()
        self.folder, self.port, self.options = folder, free_port(), options
        self.url = f"http://127.0.0.1:{self.port}"
        self.agent = None
        self.write_pipeline(sinks)

    def write_pipeline(self, sinks):
        self.pipeline = write_pipeline(
            self.folder,
            name="server",
            host="head",
            state_dir=self.folder / "state",
            sources=[{"type": "server", "listen": self.port} | self.options],
            sinks=list(sinks) or [{"type": "stdout", "records": "alert"}],
        )

    def start(self):
        self.agent = Agent(self.pipeline)
        self.agent.wait_for_log("the page is at")
        return self

    def kill(self):
        if self.agent:
            self.agent.process.send_signal(signal.SIGKILL)
            self.agent.process.wait()

    def wait_for(self, condition):
        return self.agent.wait_for(condition)

    def request(self, path, body=None, token=None, headers=()):
        """Return the response, with its body as `text`."""
        headers = dict(headers) | ({"Authorization": f"Bearer {token}"} if token else {})
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 30)) as client:
            client.request("GET" if body is None else "POST", path, body, headers)
            response = client.getresponse()
            response.text = response.read().decode()
        return response

    def ask(self, path, body=None):
        body = None if body is None else json.dumps(body)
        response = self.request(path, body, self.options.get("user_token"))
        assert response.status == 200, response.text
        return json.loads(response.text)

    def send(self, *records):
        """Post records as an agent does, and expect all to be accepted."""
        for start in range(0, len(records), 500):
            body = jsonl.encode_lines(records[start : start + 500])
            response = self.request("/v1/records", body, self.options.get("agent_token"))
            assert (response.status, json.loads(response.text).get("rejected")) == (200, [])

    def command(self, *arguments):
        return gpustream(*arguments, "--server", self.url)

    def rows(self, *arguments):
        done = self.command(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json_lines(done.stdout)

    def statuses(self):
        return {row["host"]: row["status"] for row in self.ask("/v1/nodes")["nodes"]}

    def firing(self):
        return self.ask("/v1/alerts")["alerts"]

    def history(self, query=""):
        return self.ask(f"/v1/alerts/history?{query}")["alerts"]


def node_tags(host):
    return {"host": host, "entity": "node", "id": host}


def gpu_tags(host, index=0, **more):
    tags = {"host": host, "entity": "gpu", "id": f"GPU-{host}-{index}", "index": str(index)}
    tags |= {"vendor": "nvidia", "model": "NVIDIA H100 80GB HBM3", "serial": f"S-{host}-{index}"}
    return tags | {"pci": f"0000:{index + 16:x}:00.0"} | more


def fault(host, index=0, code="79", time_us=None, tags=(), **values):
    """Return the firing of a critical Xid."""
    time_us = time_us or now_us()
    tags = gpu_tags(host, index, rule="xid", code=code, severity="critical") | dict(tags)
    usual = {"alert_id": unique_name()[-16:], "state": "firing", "origin": "agent"}
    usual |= {"since_us": time_us, "message": f"Xid {code}", "action": "reboot_node"}
    values = {name: value for name, value in (usual | values).items() if value is not None}
    return Record("alert", time_us, tags, values)


def ending(firing, reason="recovered", time_us=None):
    return resolution(firing, time_us or now_us(), reason, "it is over")


def beat(host, *alerts, interval=30.0, gpus=2, samples=None, **values):
    """Return a heartbeat that lists these alerts."""
    rank, time_us = max((alert.rank for alert in alerts), default=0), now_us()
    usual = {"status": SEVERITIES[rank] if rank else "ok", "alerts_complete": 1, "gpus": gpus}
    usual |= {"interval_seconds": float(interval), "version": "0.2.0"}
    if samples is None:
        samples = [reading(host, index) for index in range(gpus)]
    tags = node_tags(host) | {"origin": "agent"}
    return heartbeat.build(time_us, tags, usual | values, list(alerts), samples)


def reading(host, index, tags=(), **values):
    usual = {"up": 1, "gpu_util_percent": 91.0, "memory_util_percent": 48.0, "power_watts": 610.0}
    usual |= {"memory_used_bytes": 60 << 30, "memory_total_bytes": 80 << 30, "sm_clock_mhz": 1980}
    usual |= {"power_limit_watts": 700.0, "temperature_celsius": 64.0}
    return Record("sample", now_us(), gpu_tags(host, index) | dict(tags), usual | values)


def job(host, job_id, start_us, seconds, state="ended", gpus=2, tags=(), **values):
    """Return one host's record of a job that has used 500 W on each GPU, and idled for a tenth."""
    usual = {"state": state, "start_us": start_us, "duration_seconds": float(seconds), "gpus": gpus}
    usual |= {"gpu_seconds": float(gpus * seconds), "idle_seconds": seconds / 10}
    usual |= {"energy_joules": 500.0 * gpus * seconds, "gpu_util_avg_percent": 80.0}
    usual["devices"] = ",".join(f"GPU-{host}-{index}" for index in range(gpus))
    if state == "ended":
        usual["reason"] = "stopped"
    own = {"host": host, "entity": "job", "id": job_id, "job_id": job_id, "user": "ada"}
    return Record("job", start_us + round(seconds * 1e6), own | dict(tags), usual | values)
