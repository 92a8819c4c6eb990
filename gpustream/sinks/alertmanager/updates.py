"""Turns an alert's record into what Alertmanager's API takes."""

import math
import time
from datetime import UTC, datetime
from typing import Any, NamedTuple

from gpustream.formats import advice, text
from gpustream.formats.prometheus.text import safe_name
from gpustream.records import FIRING, Record
from gpustream.wording import printable

Labels = tuple[tuple[str, str], ...]

ENDED = -math.inf

CLOCK_TOLERANCE_SECONDS = 2.0
"""A smaller difference between this clock and a server's cannot be told from its Date header."""

# A true resolution replaces the annotations, so this text is left only on an alert that expired.
_IF_RESOLVED = (
    "If this text is on a resolved alert, the agent stopped reporting and the fault may remain."
)


class Update(NamedTuple):
    """This is an alert's record, with the time at which Alertmanager is to end the alert."""

    record: Record
    ends: float
    """This is a monotonic time, or `ENDED` if the alert is to end at once."""

    def encode(self, server_now: float) -> dict[str, Any]:
        """Return the alert as JSON values, given the time on the server's clock."""
        record = self.record
        # Alertmanager ignores a resolution whose end is in its own future, however slightly.
        surely_past = server_now - CLOCK_TOLERANCE_SECONDS - 1
        if (left := self.ends - time.monotonic()) > 0:
            ends = server_now + left
        else:
            ends = min(record.time_us / 1e6, surely_past)
        values: dict[str, Any] = dict(record.values)
        since = values.pop("since_us", None)
        starts = min((since if isinstance(since, int) else record.time_us) / 1e6, server_now, ends)
        values["summary"] = values.pop("message", "")
        values["description"] = f"{text.place(record.tags)}: {values['summary']}"
        if values.pop("state", None) == FIRING:
            values["if_resolved"] = _IF_RESOLVED
            if what := advice.what_to_do(record):
                values["description"] += f". What to do: {what}."
        else:
            values["resolved_at"] = _iso_time(record.time_us / 1e6)
        return {
            "labels": dict(labels_of(record)),
            "annotations": {
                safe_name(name): printable(str(value)) for name, value in values.items()
            },
            "startsAt": _iso_time(starts),
            "endsAt": _iso_time(ends),
        }


def labels_of(record: Record) -> Labels:
    """Return the labels of an alert: its tags, its `action`, and its rule as `alertname`.

    Labels are an alert's only identity in Alertmanager, so nothing that can change is a label. An
    action does not change, as a fault that needs another one raises a new alert.
    """
    labels = {safe_name(tag): printable(value) for tag, value in record.tags.items() if value}
    labels["action"] = printable(str(record.values.get("action") or "none"))
    return tuple(sorted((labels | {"alertname": record.tags.get("rule", "gpustream")}).items()))


def _iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(max(seconds, 0), UTC).isoformat(timespec="milliseconds")
