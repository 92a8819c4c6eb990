"""Makes one event of a fault that both a driver and the kernel log report.

The two share no id, so they pair by GPU, code and time of arrival. The log's line says more, and
goes at once; the driver's event waits for it. Times are monotonic seconds, passed in.
"""

from collections import deque

from gpustream.records import Record

WAIT_SECONDS = 0.5
# How far apart two reports can arrive and still be one fault.
_WINDOW_SECONDS = 5.0
# The driver says that a reset has ended, and only the log says how.
_SAME = {("gpu_reset", "succeeded"): "ended", ("gpu_reset", "failed"): "ended"}

_Key = tuple[str, str, str]


def _key(event: Record) -> _Key:
    name, code = event.tags["event"], event.tags.get("code", "")
    return event.tags["id"], name, _SAME.get((name, code), code)


class _Unpaired:
    def __init__(self) -> None:
        self._reports: dict[_Key, deque[tuple[float, str]]] = {}
        self._swept = 0.0

    def add(self, event: Record, now: float) -> None:
        if now - self._swept > _WINDOW_SECONDS:
            self._swept = now
            recent = self._reports.items()
            self._reports = {k: v for k, v in recent if v and now - v[-1][0] <= _WINDOW_SECONDS}
        reports = self._reports.setdefault(_key(event), deque(maxlen=100_000))
        reports.append((now, event.tags["severity"]))

    def take(self, event: Record, now: float) -> str | None:
        """The severity of the report that this event pairs with, if there is one."""
        reports = self._reports.get(_key(event))
        while reports:
            arrived, severity = reports.popleft()
            if now - arrived <= _WINDOW_SECONDS:
                return severity
        return None


class FaultDeduplicator:
    def __init__(self) -> None:
        self.logs = 0
        """How many kernel logs are being followed. With none, nothing waits."""
        self._logged = _Unpaired()
        self._reported = _Unpaired()

    def is_news_from_log(self, event: Record, now: float) -> bool:
        severity = self._reported.take(event, now)
        if severity is None:
            self._logged.add(event, now)
        # The line came too late to replace its twin, but may know that the fault is another sort.
        return severity != event.tags["severity"]

    def is_news_from_driver(self, event: Record, now: float) -> bool:
        """To be asked once the event has waited."""
        if self._logged.take(event, now):
            return False
        if self.logs:
            self._reported.add(event, now)
        return True
