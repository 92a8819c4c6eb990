"""The present, as a view sees it: the latest values, and the alerts that are firing."""

import time

from gpustream.records import Record, Series, Value


class CurrentState:
    def __init__(self, stale_after: float) -> None:
        self._stale_after = stale_after
        self._series: dict[Series, tuple[Record, dict[str, tuple[float, Value]]]] = {}
        self._alerts: dict[Value, Record] = {}

    def samples(self) -> list[Record]:
        """One per series, with the latest value of each field that is not stale."""
        oldest = time.monotonic() - self._stale_after
        samples = []
        for series, (newest, fields) in list(self._series.items()):
            if values := {name: value for name, (seen, value) in fields.items() if seen >= oldest}:
                samples.append(newest.with_values(values))
            else:
                del self._series[series]
        return samples

    def alerts(self) -> list[Record]:
        """The firing record of each alert that has not resolved."""
        return list(self._alerts.values())

    def refresh(self, alerts: list[Record]) -> None:
        """Called by the pipeline."""
        for alert in alerts:
            if own := self._alerts.get(alert_id := alert.values["alert_id"]):
                figures = {k: v for k, v in alert.values.items() if k in ("count", "value")}
                self._alerts[alert_id] = own.with_values(own.values | figures)

    def update(self, records: list[Record]) -> None:
        """Called by the pipeline."""
        now = time.monotonic()
        for record in records:
            values = record.values
            if record.kind == "sample":
                known = self._series.get(record.series)
                fields = known[1] if known and values.get("up") != 0 else {}
                fields.update({name: (now, value) for name, value in values.items()})
                self._series[record.series] = record, fields
            elif record.kind == "alert" and "alert_id" in values:
                if values.get("state") == "firing":
                    self._alerts[values["alert_id"]] = record
                else:
                    self._alerts.pop(values["alert_id"], None)
