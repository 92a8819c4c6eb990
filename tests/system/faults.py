"""The faults of a chaos round. A server's outage lasts through those that follow it."""

import signal
import time
from collections import Counter

import msgspec

from gpustream.storage.spool import frames
from tests.standins.nvml import GPU_LOST
from tests.support.agent import driver_processes
from tests.support.logs import append, xid
from tests.system.rig import GPUS, SERVERS, SINKS


class Faults:
    KINDS = (
        *("kill", "kill", "server_stop", "server_freeze", "server_restart", "connection_reset"),
        *("truncated_spool", "flipped_bit", "full_disk", "reload", "bad_reload", "clean_restart"),
        *("driver_hang", "driver_crash", "lost_gpu"),
        *("poison_record", "slow_server", "lost_state", "emptied_state", "clock_step"),
    )

    def __init__(self, rig, dice):
        self.rig, self.dice = rig, dice
        self.logged = 0
        self.destroyed = {name: [] for name in SINKS}
        """The records that were in the parts of spool files that have been damaged."""
        self.state_losses = Counter()
        self._outages = {}
        self._variant = 0
        self._clock_steps = dice.sample(range(1, 80), 79)  # within Kafka's week of retention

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
        for front in self.rig.fronts.values():
            front.poisons.clear()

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

    def slow_server(self):
        """It takes the records, and says so late: within the sink's deadline, or after it."""
        name = self._healthy(list(self.rig.fronts))
        front = self.rig.fronts[name]
        front.delay = self.dice.choice([1, 4])
        self._outages[name] = lambda: setattr(front, "delay", 0)
        self._log_a_fault()
        time.sleep(front.delay)

    def poison_record(self):
        """The server fails an Xid's event and alert to the end of the round, and takes the rest."""
        rig, name = self.rig, self._healthy(list(self.rig.fronts))
        front, marker = rig.fronts[name], f"poison-{self.logged}."
        status = self.dice.choice([500, 500, 409, 503, None])
        failures, front.poisons[marker.encode()] = front.failures, status
        # Each of these codes is unknown, and so has an alert of its own.
        self._log_a_fault(1000 + self.logged, marker)
        rig.wait_for(lambda: front.failures > failures)
        self._log_a_fault(code := 1000 + self.logged)
        rig.wait_for(lambda: rig.has_alert(name, code))
        if status is None:  # or the round would do little but wait for its deadlines
            front.poisons[marker.encode()] = 500

    def lost_state(self):
        self._lose_state(lambda path: [one.unlink() for one in path.parent.glob("state.db*")])

    def emptied_state(self):
        self._lose_state(lambda path: path.write_bytes(b""))

    def clock_step(self):
        """Behind the filter, rates go on only if the news of the step has passed it."""
        rig, seen = self.rig, len(self.rig.shown)
        rig.set_clock_back(self._clock_steps.pop())

        def has_rates_again():
            names = [r["tags"].get("event") for r in rig.shown[seen:]]
            after = rig.shown[seen + names.index("clock_step") :] if "clock_step" in names else []
            return any("energy_joules_rate" in record["values"] for record in after)

        rig.wait_for(has_rates_again)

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

    def _healthy(self, names):
        name = self.dice.choice(names)
        if name in self._outages:
            self._outages.pop(name)()
        return name

    def _healthy_server(self):
        return (name := self._healthy(SERVERS)), self.rig.servers[name]

    def _lose_state(self, spoil):
        rig = self.rig
        if number := self.dice.choice([signal.SIGKILL, signal.SIGTERM, None]):
            rig.end(number)
        spoil(rig.disk.folder / "state.db")
        if number:
            rig.start()
        word = "has been restored" if number else "state.db has gone"
        self._log_a_fault()
        self.state_losses[word] += 1
        rig.wait_for(lambda: sum(word in line for line in rig.log) >= self.state_losses[word])

    def _damage(self, change):
        rig = self.rig
        slow = [name for name, front in rig.fronts.items() if front.delay]
        down = [name for name in self._outages if name not in slow]
        name = down[0] if down else self.server_freeze()
        self._log_a_fault()
        time.sleep(2)  # for a backlog to reach the disk
        rig.end(signal.SIGKILL)
        paths = sorted(p for p in rig.disk.folder.glob(f"spool/{name}/*") if p.stat().st_size)
        before = (path := self.dice.choice(paths)).read_bytes()
        path.write_bytes(after := bytes(change(bytearray(before))))
        # An alert's file has a copy, so damage to either must cost nothing.
        for frame in (one for one in frames.decode(before) if one.kind != "alert"):
            if frames.encode(frame) not in after:  # and not by asking the reader that is on trial
                self.destroyed[name] += msgspec.to_builtins(frames.unpack(frame.packed))
        rig.start()

    def _log_a_fault(self, code=None, text="text"):
        """Each has its own pid, by which to find it."""
        self.logged += 1
        code, bus = code or self.dice.choice([13, 48, 74, 92]), 0x1A + self.dice.randrange(GPUS)
        append(self.rig.kernel_log, xid(code, f"0000:{bus:02x}:00", f"pid={self.logged}, {text}"))
