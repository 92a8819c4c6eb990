"""What each NVIDIA Xid means.

The codes and actions in xid.csv follow NVIDIA's Xid catalog; causes and severities are
model-labelled from it.
"""

import csv
from functools import cache
from pathlib import Path

from gpustream.records import Record


@cache
def _table() -> dict[str, dict[str, str]]:
    with Path(__file__).with_name("xid.csv").open(encoding="utf-8", newline="") as file:
        return {row["code"]: row for row in csv.DictReader(file)}


def xid_event(time_us: int, tags: dict[str, str], code: int) -> Record:
    """The event for one Xid. A code that the table lacks is a warning."""
    unknown = {"short_name": "unknown code", "severity": "warning", "action": "none"}
    row = _table().get(str(code), unknown)
    return Record(
        "event",
        time_us,
        tags | {"event": "xid", "code": str(code), "severity": row["severity"]},
        {"message": f"Xid {code}: {row['short_name']}", "action": row["action"], "count": 1},
    )
