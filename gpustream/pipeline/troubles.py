"""The alerts that the agent raises about itself, such as `source_down`."""

import hashlib
from collections.abc import Callable, Iterable

from gpustream.node import now_us
from gpustream.records import SOURCE_DOWN, STORAGE_DOWN, Record, Value


class Troubles:
    def __init__(
        self, host: str, tags: dict[str, str], emit: Callable[[list[Record]], None]
    ) -> None:
        self._host, self.tags, self._emit = host, tags, emit
        self._firing: dict[tuple[str, str], Record] = {}
        self._last_us = 0

    def restore(self, alerts: Iterable[Record]) -> None:
        for alert in alerts:
            if (rule := alert.tags.get("rule", "")) in (SOURCE_DOWN, STORAGE_DOWN):
                self._firing.setdefault((rule, alert.tags["id"]), alert)

    def keep_sources(self, names: set[str]) -> None:
        firing = self._firing.items()
        self._firing = {key: a for key, a in firing if key[0] != SOURCE_DOWN or key[1] in names}

    def end_all(self, how: str) -> None:
        firing, self._firing = self._firing, {}
        self._emit([resolution(alert, now_us(), "removed", how) for alert in firing.values()])

    def alerts(self) -> list[Record]:
        return list(self._firing.values())

    def report(self, rule: str, component: str, problem: str | None) -> None:
        """Fires or resolves, if that is a change."""
        alert = self._firing.get((rule, component))
        if bool(alert) == bool(problem):
            return
        now = self._last_us = max(now_us(), self._last_us + 1)
        if alert:
            del self._firing[rule, component]
            self._emit([resolution(alert, now, "recovered", "it works again")])
            return
        tags = {"host": self._host, "entity": "component", "id": component, "rule": rule}
        digest = hashlib.blake2b(repr((tags, now)).encode(), digest_size=8).hexdigest()
        values: dict[str, Value] = {"alert_id": digest, "state": "firing", "since_us": now}
        values["message"] = problem or ""
        alert = Record("alert", now, tags | {"severity": "warning"}, values).with_tags(self.tags)
        self._firing[rule, component] = alert
        self._emit([alert])


def resolution(alert: Record, time_us: int, reason: str, how: str) -> Record:
    message = f"{alert.values.get('message', '')}; {how}"
    values = alert.values | {"state": "resolved", "message": message, "reason": reason}
    return Record("alert", max(time_us, alert.time_us + 1), alert.tags, values)
