"""Takes a partition over from gpustream 0.1.0, which saved its alerts but no other state.

That release committed an offset before which no window was open, and noted a later one up to which
the sinks had everything else. The task goes through three stages, once in the partition's life:

1. It reads a little before the committed offset with all its output muted, which gives it the
   start of each window, and a sample from which to work out each rate.
2. From there to the noted offset it emits only samples, which completes the open windows.
3. It adopts the note's alerts, and from then on is like any other task.
"""

from gpustream.alerts.log import LoggedAlert
from gpustream.records import KINDS, Record, is_firing
from gpustream.runtime.fleet.saved_forms import Offsets
from gpustream.runtime.fleet.task import Task
from gpustream.sources.kafka.legacy_offsets import NotedAlert

MARGIN_US = 60_000_000
"""The task goes back this much further than the longest window, to cover any likely interval."""
_ALL_BUT_SAMPLES = tuple(kind for kind in KINDS if kind != "sample")


class WarmUp:
    """This steers one task through those stages."""

    def __init__(self, committed: Offsets, delivered: Offsets, alerts: list[NotedAlert]) -> None:
        self._committed, self._delivered, self._alerts = committed, delivered, alerts
        self.is_from_other_group = False
        """If this is true, the note may be another pipeline's. An alert that no rule here could
        have raised is then left alone."""

    def stops(self, topic: str) -> list[int]:
        """Return the offsets at which a stage ends."""
        return [self._committed.get(topic, 0), self._delivered.get(topic, 0)]

    def mute(self, task: Task, topic: str) -> None:
        """Mute what the task's next messages of this topic must not repeat."""
        committed, delivered = self.stops(topic)
        offset = task.positions[topic].offset
        task.muted = KINDS if offset < committed else _ALL_BUT_SAMPLES if offset < delivered else ()

    def is_over(self, task: Task) -> bool:
        """Return whether the task has come to where the last owner stopped."""
        return task.has_reached(self._delivered) or task.is_at_end()

    def finish(self, task: Task) -> None:
        """Adopt the note's alerts, and send any other that the warm-up has found to be firing."""
        pipeline, task.muted = task.pipeline, ()
        for alert, is_own, sink in self._alerts:
            if is_own:
                alert = alert.with_values(alert.values | {"origin": task.context.origin})
                is_adopted = pipeline.adopt(LoggedAlert(alert, sink), replaces=True)
                if self.is_from_other_group and not is_adopted:
                    continue
            if is_firing(alert) and (not sink or sink in task.sinks):
                host = task.hosts.ensure(alert.tags["host"], alert.time_us)
                host.has_raised |= is_own
                pipeline.list_alert(entry := _entry(task, alert, sink))
                routes = pipeline.routes.values()
                entry.sinks |= {route.name for route in routes if route.is_meant_for_sink(entry)}
        pipeline.resolve_orphans()
        for sink, chain in zip(["", *task.sinks], pipeline.chains(), strict=True):
            for alert in chain.alerts():
                if not pipeline.log.entry(alert):
                    pipeline.send(_entry(task, alert, sink))
        task.changed_hosts.update(task.hosts.by_name)
        pipeline.show(task.hosts.by_name)


def _entry(task: Task, alert: Record, sink: str) -> LoggedAlert:
    return LoggedAlert(alert, sink, not sink and task.pipeline.chain.filters_out(alert))
