"""The faults of a chaos round. A server's outage lasts through those that follow it."""

import signal
import time

import msgspec

from gpustream.pipeline.spool import frames
from tests.standins.nvml import GPU_LOST
from tests.support.agent import driver_processes
from tests.support.logs import append, xid
from tests.system.rig import GPUS, SINKS


class Faults:
    KINDS = (
        *("kill", "kill", "server_stop", "server_freeze", "server_restart", "connection_reset"),
        *("truncated_spool", "flipped_bit", "full_disk", "reload", "bad_reload", "clean_restart"),
        *("driver_hang", "driver_crash", "lost_gpu"),
    )

    def __init__(self, rig, dice):
        self.rig, self.dice = rig, dice
        self.logged = 0
        self.destroyed = {name: [] for name in SINKS}
        """The records that were in the parts of spool files that have been damaged."""
        self._outages = {}
        self._variant = 0

    def inject(self, kind):
        self._log_a_fault()
        getattr(self, kind)()
        self._log_a_fault()
        time.sleep(self.dice.uniform(0, 0.8))
        for name in list(self._outages):
            if self.dice.random() < 0.3:
                self._outages.pop(name)()
        if self.dice.random() < 0.3:
            self.clear_alerts()

    def heal(self):
        while self._outages:
            self._outages.popitem()[1]()

    def clear_alerts(self):
        firing = self.rig.ask("/v1/alerts")["alerts"]
        self.rig.ask("/v1/clear", {"alert_ids": [alert["values"]["alert_id"] for alert in firing]})
        return firing

    def kill(self):
        time.sleep(
            self.dice.choice([0, 0.012, 0.015, 0.02, 0.5])
        )  # often as the alert is committed
        self.rig.end(signal.SIGKILL)
        self._log_a_fault()
        self.rig.start()

    def clean_restart(self):
        self.rig.end(signal.SIGTERM)
        self.rig.start()

    def server_stop(self):
        name, server = self._healthy_server()
        server.stop()
        self._outages[name] = server.start

    def server_freeze(self):
        name, server = self._healthy_server()
        server.freeze()
        self._outages[name] = server.thaw
        return name

    def server_restart(self):
        _, server = self._healthy_server()
        server.stop()
        server.start()

    def connection_reset(self):
        for proxy in self.rig.proxies.values():
            proxy.reset()

    def truncated_spool(self):
        self._damage(lambda data: data[: self.dice.randrange(len(data))])

    def flipped_bit(self):
        def flip(data):
            data[self.dice.randrange(len(data))] ^= 1 << self.dice.randrange(8)
            return data

        self._damage(flip)

    def full_disk(self):
        """With no kill meanwhile, which would lose what is in memory."""
        rig = self.rig
        rig.disk.fill(rig.process.pid)
        self._log_a_fault()
        rig.wait_for(lambda: "storage_error" in rig.figures()["agent/pipeline"])
        time.sleep(self.dice.uniform(0, 2))
        rig.disk.free(rig.process.pid)
        rig.wait_for(lambda: "storage_error" not in rig.figures()["agent/pipeline"])

    def reload(self):
        rig, self._variant = self.rig, self._variant + 1
        rig.write_pipeline(self._variant)
        before = rig.figures()["agent/pipeline"]["reloads"]
        rig.process.send_signal(signal.SIGHUP)
        rig.wait_for(lambda: rig.figures()["agent/pipeline"]["reloads"] > before)

    def bad_reload(self):
        self.rig.pipeline.write_text("sinks: [")
        assert "not valid YAML" in self.rig.ask("/v1/reload", {})["error"]
        self.rig.write_pipeline(self._variant)

    def driver_hang(self):
        gpus = self.dice.sample(self.rig.nvml.gpus, self.dice.choice([1, GPUS]))
        self._until_down([gpu.blocked for gpu in gpus], "value", 1)

    def driver_crash(self):
        if self.dice.random() < 0.5:
            self._until_down([self.dice.choice(self.rig.nvml.gpus).crash], "value", 1)
        else:
            for child in driver_processes(self.rig.process.pid):
                child.kill()

    def lost_gpu(self):
        self._until_down([self.dice.choice(self.rig.nvml.gpus).every_call], "code", GPU_LOST)

    def _until_down(self, slots, member, value):
        for slot in slots:
            setattr(slot, member, value)
        seen = len(self.rig.shown)
        self.rig.wait_for(lambda: any(r["values"].get("up") == 0 for r in self.rig.shown[seen:]))
        time.sleep(self.dice.choice([0, 2.5]))
        for slot in slots:
            setattr(slot, member, 0)

    def _healthy_server(self):
        name = self.dice.choice(SINKS)
        if name in self._outages:
            self._outages.pop(name)()
        return name, self.rig.servers[name]

    def _damage(self, change):
        rig = self.rig
        name = next(iter(self._outages), None) or self.server_freeze()
        self._log_a_fault()
        time.sleep(2)  # for a backlog to reach the disk
        rig.end(signal.SIGKILL)
        paths = sorted(p for p in rig.disk.folder.glob(f"spool/{name}/*") if p.stat().st_size)
        before = (path := self.dice.choice(paths)).read_bytes()
        path.write_bytes(after := bytes(change(bytearray(before))))
        for frame in frames.decode(before):
            if frames.encode(frame) not in after:  # and not by asking the reader that is on trial
                self.destroyed[name] += msgspec.to_builtins(frames.unpack(frame.packed))
        rig.start()

    def _log_a_fault(self):
        """Each has its own pid, by which to find it."""
        self.logged += 1
        code, bus = self.dice.choice([13, 48, 74, 92]), 0x1A + self.dice.randrange(GPUS)
        append(self.rig.kernel_log, xid(code, f"0000:{bus:02x}:00", f"pid={self.logged}, text"))
