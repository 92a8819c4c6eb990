from gpustream.drivers import reader
from gpustream.drivers.protocol import Parts, Readout, Status
from gpustream.drivers.schedule import PollRequest


class LateLimit:
    """A driver whose power limit appears only when the test says so."""

    has_limit = has_history = False
    means = ()

    def parts(self, position, fields):
        return Parts([], {})

    def read(self, position, fields):
        values = {name: 1.0 for name in fields if self.has_limit or name != "power_limit_watts"}
        return Readout(0, values, dict.fromkeys(fields - values.keys(), Status.UNSUPPORTED))


def test_a_field_that_never_worked_is_asked_for_again_each_minute(monkeypatch):
    now = 0
    monkeypatch.setattr(reader, "monotonic", lambda: now)
    driver = LateLimit()
    gpu = reader.GpuReader(driver, 0, lambda _: None)
    request = PollRequest(0, (0,), ("power_watts", "power_limit_watts"), 10**9)
    seen = []
    for now in range(63):
        driver.has_limit = now > 10
        if "power_limit_watts" in gpu.read([request]).values:
            seen.append(now)
    assert seen == [60, 61, 62]
