"""Picks the records that one sink gets, by its options, its own transforms and the filters."""

from gpustream import events
from gpustream.alerts.log import AlertLog, LoggedAlert
from gpustream.config.registry import is_built_in
from gpustream.formats import heartbeat
from gpustream.records import SEVERITIES, Kind, Record
from gpustream.runtime.chain import TransformChain
from gpustream.runtime.heartbeat_samples import HeartbeatSamples
from gpustream.runtime.steps import Step
from gpustream.sinks.base import Output
from gpustream.transforms.filter import Filter


class SinkRoute:
    """This leads from the output of the pipeline's shared transforms to one sink."""

    def __init__(self, sink: Output, chain: TransformChain, alert_log: AlertLog) -> None:
        """`chain` has the sink's own transforms. `alert_log` is told which alerts the sink gets."""
        self.sink, self.name, self.chain = sink, str(sink.options.name), chain
        self.kinds = frozenset(sink.kinds())
        self.heartbeat_samples: HeartbeatSamples | None = None
        """If this is set, it sees every sample that comes as far as the sink."""
        self._alert_log = alert_log
        self._too_mild = SEVERITIES[: SEVERITIES.index(sink.options.min_severity)]
        self._filters = [each for each in chain.with_upstream() if isinstance(each, Filter)]
        self._job_filters = [each for each in self._filters if each.chooses_jobs()]
        self._has_plugins = not all(map(is_built_in, chain.transforms))

    def select(
        self, records: list[Record], step: Step | None = None, muted: tuple[Kind, ...] = ()
    ) -> list[Record]:
        """Run the sink's own transforms, and return the records that the sink is to get.

        Output of the `muted` kinds is discarded.
        """
        if self.chain.transforms:
            records = self.chain.process(records, step)
            if "alert" not in muted:
                records = self._alert_log.note(records, self.chain.withheld, self.name)
        if self.heartbeat_samples:
            self.heartbeat_samples.add(records)
        kinds = self.kinds.difference(muted) if muted else self.kinds
        selected = [record for record in records if record.kind in kinds]
        if too_mild := self._too_mild:
            selected = [each for each in selected if each.tags.get("severity") not in too_mild]
        if self._job_filters:
            selected = [record for record in selected if not self._is_of_excluded_job(record)]
        if self.sink.pages and selected:
            selected = self._alert_log.without_silenced(self.name, selected)
        if self._alert_log.changes and "alert" in kinds:
            self._alert_log.note_sent(self.name, selected)
            selected += self._alert_log.missing_resolutions(self.name, selected)
        return self.sink.choose(selected)

    def select_firing(self, alerts: list[Record]) -> list[Record]:
        """Return those of these firing alerts that the sink is to have, and note that it has."""
        selected = self.select(alerts)
        self._alert_log.note_sent(self.name, selected)
        return selected

    def select_unsent(self, entries: list[LoggedAlert]) -> list[Record]:
        """Return those of these firing alerts that the sink has not had, and is now to have."""
        in_reach = (each for each in entries if each.sink_of_rule in ("", self.name))
        new = [e.alert for e in in_reach if self.name not in e.sinks and not e.is_withheld]
        return self.select_firing(new) if new and "alert" in self.kinds else []

    def is_meant_for_sink(self, entry: LoggedAlert) -> bool:
        """Return whether the sink was sent this firing alert, or would be if it fired now."""
        if self.name in entry.sinks:
            return True
        is_in_reach = entry.sink_of_rule in ("", self.name) and not entry.is_withheld
        return is_in_reach and not self._has_plugins and bool(self.filter(entry.alert))

    def filter(self, record: Record) -> Record | None:
        """Return what the filters and `min_severity` leave of a record, with no other effect."""
        kept = None if record.tags.get("severity") in self._too_mild else record
        for each in self._filters:
            kept = kept and each.apply(kept)
        return kept

    def accepts(self, record: Record) -> bool:
        """Return whether the filters and `min_severity` let a record through to the sink."""
        return bool(self.filter(record)) and not self._is_of_excluded_job(record)

    def relay(self, beat: Record) -> list[Record]:
        """Return another agent's heartbeat in a list, which is empty if the sink is not to get it.

        The heartbeat is unchanged, unless it lists what a filter keeps from the sink.
        """
        if "heartbeat" not in self.kinds or not self.sink.choose([beat]) or not self.filter(beat):
            return []
        if self._filters or self._too_mild or self._has_plugins:
            beat = heartbeat.filtered(beat, self._filter_listed)
        return [beat]

    def _is_of_excluded_job(self, record: Record) -> bool:
        # The start and stop of a job pass every filter, but only for the sake of the transforms.
        is_of_job = record.tags["entity"] == "job"
        return is_of_job and any(each.excludes_job(record.tags) for each in self._job_filters)

    def _filter_listed(self, record: Record) -> Record | None:
        if record.kind == "alert" and (entry := self._alert_log.entry(record)):
            return record if self.is_meant_for_sink(entry) else None
        return record if record.tags.get("event") == events.SILENCE else self.filter(record)
