"""Keeps a replay from giving an alert twice: once as recorded, and once from the same rule."""

from collections.abc import Callable

from gpustream.records import Record, is_firing


class RecordedAlerts:
    """This filters out the recorded alerts that the pipeline's own rules will raise again."""

    def __init__(self, has_rule: Callable[[str], bool]) -> None:
        """`has_rule` returns whether the pipeline has a rule of a given name."""
        self._has_rule = has_rule
        self._kinds_seen: set[str] = set()
        self._passed_ids: set[object] = set()
        """These alerts' firings were passed on, so their resolutions must be passed on too."""

    def without_repeats(self, records: list[Record]) -> list[Record]:
        """Return the records, less the alerts that a rule of the pipeline will raise again.

        Heartbeats are left out too. They list the recorded alerts, and an old heartbeat that
        reached a live topic would make its consumers end every newer alert of that host.
        """
        # The whole batch is noted first, because alerts overtake the samples that raised them.
        kinds = {record.kind for record in records}
        self._kinds_seen |= kinds
        if "heartbeat" in kinds:
            records = [record for record in records if record.kind != "heartbeat"]
        if "alert" not in kinds:
            return records
        return [each for each in records if each.kind != "alert" or not self._is_raised_again(each)]

    def _is_raised_again(self, alert: Record) -> bool:
        """Return whether the pipeline has the alert's rule, and the records that the rule needs."""
        if not self._has_rule(alert.tags.get("rule", "")):
            return False
        alert_id = alert.values.get("alert_id")
        # A rule cannot raise an alert again from a recording that lacks what the rule judges.
        needed_kinds = {"sample"} if "field" in alert.values else {"sample", "event"}
        if alert_id not in self._passed_ids and not needed_kinds.isdisjoint(self._kinds_seen):
            return True
        if is_firing(alert):
            self._passed_ids.add(alert_id)
        else:
            self._passed_ids.discard(alert_id)
        return False
