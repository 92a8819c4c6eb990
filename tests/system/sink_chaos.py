"""`python -m tests.system.sink_chaos`: faults around `otlp`, `remote_write` and `pagerduty`.

Remote write goes to the real Prometheus. The other two go to stand-ins.
"""

import argparse
import random
import signal
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from gpustream.cli.client import Client
from tests.sinks.test_remote_write import RECEIVER, stored
from tests.support.agent import Agent, write_pipeline
from tests.support.logs import append, xid
from tests.support.protocol_servers import ROUTING_KEY, OtlpReceiver, PagerDuty
from tests.support.servers import Prometheus
from tests.support.status import figures
from tests.system.proxy import Proxy

SINKS = ("otlp", "remote_write", "pagerduty")
KINDS = ("kill", "restart", "reload", "reset", "stop_store", "freeze_store", "refuse", "delay")


class Round(ExitStack):
    def __init__(self, folder, dice):
        super().__init__()
        self.folder, self.dice, self.socket = folder, dice, folder / "agent.sock"
        self.shown, self.kills_ms, self.codes = [], [], []

    def set_up(self):
        self.store = self.enter_context(Prometheus(self.folder, {}, RECEIVER))
        self.collector, self.pager = map(self.enter_context, (OtlpReceiver(), PagerDuty()))
        ports = self.collector.server_port, self.store.port, self.pager.server_port
        self.proxies, sinks = [Proxy() for _ in SINKS], []
        for name, proxy, port in zip(SINKS, self.proxies, ports, strict=True):
            self.callback(proxy.close)
            proxy.target = port
            sinks.append({"type": name, "url": f"http://127.0.0.1:{proxy.port}", "timeout": "2s"})
        sinks[-1]["routing_key"] = ROUTING_KEY
        (self.folder / "kern.log").touch()
        self.pipeline = write_pipeline(
            self.folder,
            state_dir="state",
            socket=self.socket,
            sources=[
                {"type": "simulated", "count": 1, "interval": "200ms"},
                {"type": "kernel_log", "path": self.folder / "kern.log", "from": "start"},
            ],
            transforms=[{"type": "health"}],
            sinks=[*sinks, {"type": "stdout", "flush_interval": "0"}],
        )
        self.start()
        self.callback(lambda: self.agent.process.poll() is None and self.agent.stop(signal.SIGKILL))

    def start(self):
        self.agent = Agent(self.pipeline)
        self.agent.wait_for_samples(2)

    def end(self, number):
        if number == signal.SIGKILL:
            self.kills_ms.append(time.time() * 1000)
        self.agent.stop(number)
        assert "Traceback" not in self.agent.log
        self.shown += self.agent.records("sample")

    def inject(self, kind):
        # Each of these codes is unknown, and so has an alert of its own.
        self.codes.append(str(1000 + len(self.codes)))
        append(self.folder / "kern.log", xid(int(self.codes[-1])))
        seconds, front = self.dice.uniform(0.5, 4), self.dice.choice([self.collector, self.pager])
        if kind in ("kill", "restart"):
            self.end(signal.SIGKILL if kind == "kill" else signal.SIGTERM)
            self.start()
        elif kind == "reload":
            Client(self.socket).ask("/v1/reload", {})
        elif kind == "reset":
            for proxy in self.proxies:
                proxy.reset()
        elif kind == "refuse":
            front.answers += [(self.dice.choice([502, 503, 401]), b"not now")] * 2
        elif kind == "delay":
            front.delay = 3
            time.sleep(seconds)
            front.delay = 0
        else:
            is_stop = kind == "stop_store"
            (self.store.stop if is_stop else self.store.freeze)()
            time.sleep(seconds)
            (self.store.start if is_stop else self.store.thaw)()
        time.sleep(self.dice.uniform(0, 1))

    def settle(self):
        def firing():
            return [each["values"]["alert_id"] for each in ask("/v1/alerts")["alerts"]]

        ask, wait_for = Client(self.socket).ask, self.agent.wait_for
        wait_for(lambda: {log.get("code") for log in self.collector.logs} >= set(self.codes))
        ask("/v1/clear", {"alert_ids": firing()})
        wait_for(lambda: not firing())
        ask("/v1/release", {"seconds": 600})  # The queues can then run dry.
        time.sleep(1.5)
        wait_for(lambda: not any(figures(self.socket)[name]["records_queued"] for name in SINKS))
        books = figures(self.socket)
        assert not any(books[name]["records_rejected"] for name in SINKS), books
        self.end(signal.SIGTERM)

    def audit(self, say):
        times = (each["time_us"] // 1000 for each in self.shown)
        polls = {at for at in times if not any(0 <= kill - at < 1200 for kill in self.kills_ms)}
        points = [point for point in self.collector.points if point["name"] == "hw.power"]
        assert polls - {int(point["timeUnixNano"]) // 10**6 for point in points} == set()
        assert polls - stored(self.store, "gpustream_power_watts").keys() == set()
        alerts = [log for log in self.collector.logs if log.get("rule") == "xid"]
        firings = {log["alert_id"]: log["code"] for log in alerts if log["state"] == "firing"}
        assert sorted(firings.values()) == self.codes
        assert {log["alert_id"] for log in alerts if log["state"] == "resolved"} == firings.keys()
        assert set(self.pager.opened) >= firings.keys()
        assert len(self.pager.opened) == len(set(self.pager.opened)), "an alert has paged twice"
        assert self.pager.open == {}
        say(
            f"both stores have all {len(polls):,} polls; {len(firings)} alerts paged and ended once"
        )


def run(folder, count, seed, say=print):
    dice = random.Random(seed)
    kinds = [kind for _ in range(count) for kind in dice.sample(KINDS, len(KINDS))][:count]
    with Round(folder, dice) as this:
        this.set_up()
        for kind in kinds:
            this.inject(kind)
        this.settle()
        this.audit(say)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=120)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run(Path(scratch), arguments.faults, arguments.seed)
