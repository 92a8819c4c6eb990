"""Makes one event of a fault that both a driver and the kernel log report.

The two reports share no id, so they are paired by GPU, code and time of arrival. The log's line
says more, so it is sent at once, while the driver's event waits `WAIT_SECONDS` for it. Each `now`
is a monotonic time in seconds.
"""

from collections import deque

from gpustream.records import Record

WAIT_SECONDS = 0.5
# Two reports that arrive further apart than this are two faults.
_WINDOW_SECONDS = 5.0
# The driver only says that a reset has ended, while the log says whether it succeeded.
_CODE_FOR_PAIRING = {("gpu_reset", "succeeded"): "ended", ("gpu_reset", "failed"): "ended"}

_Key = tuple[str, str, str]


def _key(event: Record) -> _Key:
    """Return what two reports of one fault have in common: the device, event name and code."""
    name, code = event.tags["event"], event.tags.get("code", "")
    return event.tags["id"], name, _CODE_FOR_PAIRING.get((name, code), code)


class _UnpairedReports:
    """This holds one side's recent reports that the other side has not repeated yet."""

    def __init__(self) -> None:
        self._reports: dict[_Key, deque[tuple[float, str]]] = {}
        self._swept_at = 0.0

    def add(self, event: Record, now: float) -> None:
        """Remember a report, and from time to time forget those that are too old to pair."""
        if now - self._swept_at > _WINDOW_SECONDS:
            self._swept_at = now
            self._reports = {
                key: reports
                for key, reports in self._reports.items()
                if reports and now - reports[-1][0] <= _WINDOW_SECONDS
            }
        reports = self._reports.setdefault(_key(event), deque(maxlen=100_000))
        reports.append((now, event.tags["severity"]))

    def take(self, event: Record, now: float) -> str | None:
        """Remove the report that this event duplicates and return its severity, or return None."""
        reports = self._reports.get(_key(event))
        while reports:
            arrived, severity = reports.popleft()
            if now - arrived <= _WINDOW_SECONDS:
                return severity
        return None


class FaultDeduplicator:
    """This decides which reports to send. A pipeline's sources share one."""

    def __init__(self) -> None:
        self.logs = 0
        """This many kernel logs are being followed. If there is none, drivers' events do not wait.
        """
        self._logged = _UnpairedReports()
        self._reported = _UnpairedReports()

    def is_news_from_log(self, event: Record, now: float) -> bool:
        """Return whether to send a log's event. A duplicate of a driver's event is not sent."""
        severity = self._reported.take(event, now)
        if severity is None:
            self._logged.add(event, now)
        # If the driver's event has been sent already, the log's is sent too only if its text gives
        # the fault a different severity.
        return severity != event.tags["severity"]

    def is_news_from_driver(self, event: Record, now: float) -> bool:
        """Return whether to send a driver's event. Call this after its `WAIT_SECONDS`."""
        if self._logged.take(event, now):
            return False
        if self.logs:
            self._reported.add(event, now)
        return True
