"""Turns an alert's record into what Alertmanager's API takes."""

import math
import time
from datetime import UTC, datetime
from typing import Any, NamedTuple

from gpustream.formats.prometheus.text import safe_name
from gpustream.records import Record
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
    record: Record
    ends: float
    """When Alertmanager is to end the alert, in monotonic time, or `ENDED`."""

    def encode(self, server_now: float) -> dict[str, Any]:
        """Return the alert as JSON values, given the time on the server's clock."""
        record = self.record
        # Alertmanager ignores a resolution whose end is in its own future, however slightly.
        surely_past = server_now - CLOCK_TOLERANCE_SECONDS - 1
        if (left := self.ends - time.monotonic()) > 0:
            ends = server_now + left
        else:
            ends = min(record.time_us / 1e6, surely_past)
        values = dict(record.values)
        since = values.pop("since_us", None)
        starts = min((since if isinstance(since, int) else record.time_us) / 1e6, server_now, ends)
        values["summary"] = values.pop("message", "")
        if values.pop("state", None) == "firing":
            values["if_resolved"] = _IF_RESOLVED
        else:
            values["resolved_at"] = _moment(record.time_us / 1e6)
        return {
            "labels": dict(labels_of(record)),
            "annotations": {
                safe_name(name): printable(str(value)) for name, value in values.items()
            },
            "startsAt": _moment(starts),
            "endsAt": _moment(ends),
        }


def is_firing(record: Record) -> bool:
    return record.values.get("state") == "firing"


def labels_of(record: Record) -> Labels:
    """Labels are an alert's only identity in Alertmanager, so nothing that changes is a label."""
    labels = {safe_name(tag): printable(text) for tag, text in record.tags.items() if text}
    return tuple(sorted((labels | {"alertname": record.tags.get("rule", "gpustream")}).items()))


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(max(seconds, 0), UTC).isoformat(timespec="milliseconds")
