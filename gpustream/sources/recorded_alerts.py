"""Keeps a replay from giving an alert twice: once as recorded, and once from the same rule."""

from collections.abc import Callable

from gpustream.records import Record


class RecordedAlerts:
    """`has_rule` says whether the pipeline has a rule of a given name."""

    def __init__(self, has_rule: Callable[[str], bool]) -> None:
        self._has_rule = has_rule
        self._kinds_seen: set[str] = set()
        self._kept: set[object] = set()
        """The ids of the alerts whose firing was passed on, so that their resolution is too."""

    def without_repeats(self, records: list[Record]) -> list[Record]:
        # All are looked at first, because alerts overtake the samples that raised them.
        self._kinds_seen.update(record.kind for record in records)
        return [one for one in records if one.kind != "alert" or not self._is_raised_again(one)]

    def _is_raised_again(self, alert: Record) -> bool:
        if not self._has_rule(alert.tags.get("rule", "")):
            return False
        identity = alert.values.get("alert_id")
        # A rule cannot raise an alert again from a recording that lacks what the rule judges.
        judged = {"sample"} if "field" in alert.values else {"sample", "event"}
        if identity not in self._kept and not judged.isdisjoint(self._kinds_seen):
            return True
        if alert.values.get("state") == "firing":
            self._kept.add(identity)
        else:
            self._kept.discard(identity)
        return False
