"""An agent between stand-in GPUs and real servers, with handles on all that can go wrong."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

from gpustream.cli.client import Client
from tests.standins import nvml
from tests.standins.build import compile_library
from tests.support.agent import GPUSTREAM, write_pipeline
from tests.support.broker import KafkaBroker
from tests.support.fronts import Gateway, Pager
from tests.support.servers import Influxd
from tests.support.status import figures
from tests.support.waiting import eventually
from tests.system.disks import SmallDisk
from tests.system.proxy import Proxy

GPUS = 3
SERVERS = ("influxdb", "kafka")
SINKS = (*SERVERS, "pager")
# The agent's clock is always set back by a multiple of this, which is longer than a round, so a
# record's time tells when it was really made. Kafka would refuse times that are ahead.
CLOCK_STEP_SECONDS = 7200


class Rig(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.socket, self.kernel_log = folder / "agent.sock", folder / "kern.log"
        self.shown, self.log = [], []
        """What the agent has printed. Its stdout sink has no queue on disk, and is never down."""
        self.kills_us = []
        self.process = None
        self._began_us = time.time_ns() // 1000

    def set_up(self):
        folder = self.folder
        self.proxies = {name: Proxy() for name in SINKS}
        for name, proxy in self.proxies.items():
            self.callback(proxy.close)
            (folder / name).mkdir()
        kafka = KafkaBroker(folder / "kafka", advertised_port=self.proxies["kafka"].port)
        self.servers = {"influxdb": Influxd(folder / "influxdb"), "kafka": kafka}
        for server in self.servers.values():
            self.enter_context(server)
        self.fronts = {"influxdb": Gateway(self.servers["influxdb"].port), "pager": Pager()}
        for name, front in self.fronts.items():
            self.proxies[name].target = self.enter_context(front).server_port
        self.proxies["kafka"].target = kafka.proxied_port
        self.topic = kafka.create_topic()
        self.disk = self.enter_context(SmallDisk(folder / "state", 64))
        self.nvml = nvml.NvmlStandIn(nvml.build(folder / "nvml"), folder / "gpus", GPUS).healthy()
        self.kernel_log.touch()
        compile_library(folder / "clock.so", "clock.c")
        (folder / "clock").write_bytes(bytes(8))
        self.write_pipeline(0)
        self.callback(lambda: self.process and self.end(signal.SIGKILL))
        self.start()

    def write_pipeline(self, variant):
        """Every variant changes a source, a transform and a sink."""
        influx, kafka, pager = (f"127.0.0.1:{self.proxies[name].port}" for name in SINKS)
        only_nvidia = {"type": "filter", "keep": {"tags": {"vendor": "nvidia"}}}
        rules = {"slowdown": {"for": f"{60 + variant}s"}, "sink_down": {"for": "2s"}}
        common = {"timeout": "3s", "flush_interval": f"{1000 - variant}ms"}
        self.pipeline = write_pipeline(
            self.folder,
            state_dir="state",
            socket=self.socket,
            sources=[
                {"type": "nvml", "interval": f"{200 + variant % 2}ms"},
                {"type": "kernel_log", "path": self.kernel_log, "from": "start"},
            ],
            transforms=[
                only_nvidia,
                {"type": "rate"},
                {"type": "health", "name": f"health-{variant}", "rules": rules},
                only_nvidia | {"name": "again"},
            ],
            sinks=[
                {"type": "influxdb", "url": f"http://{influx}", "database": "chaos", **common}
                | {"compression": "none"},
                {"type": "webhook", "name": "pager", "url": f"http://{pager}", "timeout": "3s"},
                {"type": "kafka", "brokers": kafka, "topic": self.topic, **common},
                {"type": "stdout", "buffer": {"type": "memory"}},
            ],
        )

    def start(self):
        self.process = subprocess.Popen(
            [GPUSTREAM, "run", self.pipeline],
            env={"PATH": "", "GPUSTREAM_RUNTIME_DIR": str(self.folder), **self.nvml.environment}
            | {"LD_PRELOAD": f"{self.folder}/clock.so", "CLOCK_STANDIN": f"{self.folder}/clock"}
            | {"PYTHONPATH": os.environ.get("PYTHONPATH", "")},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self._readers = [
            threading.Thread(
                target=self._collect, args=(self.process.stdout, self.shown, json.loads)
            ),
            threading.Thread(
                target=self._collect, args=(self.process.stderr, self.log, bytes.decode)
            ),
        ]
        for reader in self._readers:
            reader.start()
        self.wait_for(lambda: self.figures().get("source/nvml", {}).get("records_in"))

    def end(self, number):
        process, self.process = self.process, None
        assert process.poll() is None, "".join(self.log[-20:])
        process.send_signal(number)
        if number == signal.SIGKILL:
            self.kills_us.append(time.time_ns() // 1000)
        assert process.wait(60) == (-number if number == signal.SIGKILL else 0)
        for reader in self._readers:
            reader.join()

    def set_clock_back(self, steps):
        with (self.folder / "clock").open("r+b") as file:
            file.write((-steps * CLOCK_STEP_SECONDS).to_bytes(8, sys.byteorder, signed=True))

    def true_time_us(self, time_us):
        earliest_us = self._began_us - 60 * 10**6
        return earliest_us + (time_us - earliest_us) % (CLOCK_STEP_SECONDS * 10**6)

    def figures(self):
        return figures(self.socket)

    def ask(self, route, body=None):
        return Client(self.socket).ask(route, body)

    def wait_for(self, condition):
        def check():
            assert self.process.poll() is None, "".join(self.log[-20:])
            return condition()

        try:
            return eventually(check, patience=90)
        except AssertionError as error:
            parts = {name: own for name, own in self.figures().items() if "watchers" not in own}
            raise AssertionError(f"{error}\n{''.join(self.log[-20:])}\n{parts}") from None

    def has_alert(self, sink, code):
        if sink == "pager":
            return any(one["tags"].get("code") == str(code) for one in self.held_by(sink))
        return self.servers[sink].query(f"SELECT * FROM gpu_alert WHERE code = '{code}'", "chaos")

    def held_by(self, sink):
        if sink == "pager":
            return self.fronts[sink].records
        if sink == "kafka":
            records = (json.loads(m.value()) for m in self.servers[sink].messages(self.topic))
            return [record for record in records if record["kind"] != "heartbeat"]
        return [
            {"kind": kind, "time_us": row["time"], "tags": row}
            for kind, name in (("sample", "gpu"), ("event", "gpu_event"), ("alert", "gpu_alert"))
            for row in self.servers[sink].query(f"SELECT * FROM {name}", "chaos")
        ]

    @staticmethod
    def _collect(stream, lines, decode):
        with stream:
            for line in stream:
                if line.endswith(b"\n"):
                    lines.append(decode(line))
