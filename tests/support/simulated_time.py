"""A board of the stand-ins, read by the real driver and judged by `health`, in simulated time.

The rules wait for minutes, so the driver runs in the test's own process under a clock that the
test moves. Everything between the vendor's binding and the alert is the product's own code, but
for the pipe to the driver process.
"""

import json

from gpustream.drivers import device_cache, reader
from gpustream.drivers.inventory import Inventory
from gpustream.drivers.protocol import driver_class
from gpustream.drivers.schedule import PollRequest
from gpustream.fields.catalog import SETS
from gpustream.records import Record
from tests.standins.boards import NVIDIA_BOARDS
from tests.support.records import at, transform


class WatchedNode:
    def __init__(self, node, monkeypatch, health="{type: health}"):
        self.node, self.seconds, self.alerts, self.latest = node, 0.0, [], []
        self._yaml, self.health = health, transform(health)
        for module in (device_cache, reader):
            monkeypatch.setattr(module, "monotonic", lambda: self.seconds)
        for name in ("ROCM_PATH", "AMDSMI_LIB_OVERRIDE"):  # the driver sets these in its process
            monkeypatch.setenv(name, "")
            monkeypatch.delenv(name)
        self._open()

    def _open(self):
        name = "nvml" if self.node.board.name in NVIDIA_BOARDS else "amdsmi"
        self._driver = driver = driver_class(name)({})
        driver.open()
        positions = range(len(driver.entities()))
        for position in positions:
            driver.attach(position)
        inventory = Inventory()
        inventory.update([{"vendor": driver.vendor} | tags for tags in driver.entities()], ())
        driver.plan(dict.fromkeys(positions, dict.fromkeys(SETS["default"], 10.0)))
        self._tags = [{"host": "n1"} | gpu for gpu in inventory.gpus]
        self._readers = [
            reader.GpuReader(driver, position, lambda _: None) for position in positions
        ]
        self._request = PollRequest(0, tuple(positions), SETS["default"], 10**9)

    def restart(self):
        """Start the agent again, from its saved state and with the driver opened afresh."""
        saved, self.health = json.dumps(self.health.snapshot()), transform(self._yaml)
        self.health.restore(json.loads(saved))
        self._open()

    def run(self, seconds, every=10, each_poll=lambda: None):
        for _ in range(seconds // every):
            self.seconds += every
            self.node.advance(every)
            each_poll()
            self.latest = [self._poll(one) for one in self._readers]
            self.take(*self.latest)
        return self

    def take(self, *records):
        self.alerts += [one for one in self.health.process(list(records)) if one.kind == "alert"]

    def event(self, name, **values):
        tags = {"host": "n1", "entity": "node", "id": "n1", "event": name}
        self.take(Record("event", at(self.seconds + 0.5), tags, values))

    def pages(self):
        """Return the rule, GPU, severity and action of each alert that has fired."""
        firings = (alert for alert in self.alerts if alert.values["state"] == "firing")
        return [
            (a.tags["rule"], a.tags.get("index"), a.tags["severity"], a.values.get("action"))
            for a in firings
        ]

    def firing(self):
        return [alert.tags["rule"] for alert in self.health.alerts()]

    def _poll(self, gpu_reader):
        reading = gpu_reader.read([self._request])
        # A call that is made in the background has no simulated time to wait for.
        for device in self._driver._devices:
            for background_call in device.background_calls.values():
                background_call._timer and background_call._timer.join()
        values = {"up": 0} if reading.problem else {"up": 1, **reading.values}
        return Record("sample", at(self.seconds), self._tags[reading.gpu], values)
