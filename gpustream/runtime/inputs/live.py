"""Commits the batches of live sources, whose time is that of this machine's clock."""

import logging
from collections.abc import Callable

from gpustream import events, node
from gpustream.node import now_us
from gpustream.records import Value
from gpustream.runtime.inputs.wall_clock import WallClock
from gpustream.runtime.pipeline import Pipeline
from gpustream.runtime.sink_set import CommitOptions
from gpustream.runtime.steps import Advance
from gpustream.sources.base import Batch
from gpustream.storage.store import Position, State
from gpustream.transforms.capabilities import DurableTotals
from gpustream.units import format_duration, microseconds

logger = logging.getLogger(__name__)

# This is the longest that a poll takes to arrive from the driver process. When the next save is
# scheduled, older timestamps count as this old.
_LONGEST_TRANSIT_SECONDS = 0.8


class LiveInput:
    """This advances time on every tick, and puts boots, restarts and clock steps in the stream."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._hosts: set[str] = set()
        """Time advances with the clock for these hosts."""
        self._clock = WallClock()
        self._started_us = now_us()
        self._boot_id: str | None = None
        self._saved_time_us: int | None = None

    def take(self, source: str, batch: Batch, acknowledge: Callable[[object], None]) -> None:
        pipeline = self._pipeline
        records = pipeline.add_tags(batch.records)
        pipeline.note_relayed(records)
        self.check_clock()
        records = self._clock.adjust(records)
        self._hosts.update(record.tags["host"] for record in records)
        # A kill may lose one second of samples, measured from the poll and not from its arrival.
        age = (now_us() - records[0].time_us) / 1e6 if records else 0.0
        options = CommitOptions(
            position=None if batch.position is None else Position(batch.position, acknowledge),
            may_drop=not pipeline.config.policy.rereads_input,
            age=max(0.0, min(age, _LONGEST_TRANSIT_SECONDS)),
        )
        pipeline.commit(records, None, options)

    def tick(self, seconds_ago: float) -> None:
        """Advance the transforms' time to a moment before which every sample has arrived."""
        self._hosts |= self._pipeline.hosts_of_agent_alerts
        if self._hosts:
            self.check_clock()
            time_us = now_us() - microseconds(seconds_ago)
            self._pipeline.commit([], Advance(dict.fromkeys(self._hosts, time_us)))

    def check_clock(self) -> None:
        """Emit a `clock_step` event if the wall clock has been set since the last call."""
        if step_us := self._clock.step_us():
            self._emit_clock_step(step_us)

    def state(self) -> State:
        """Return what the next run needs in order to notice a reboot, or a clock set back."""
        time_us = self._pipeline.latest_sample_us or self._saved_time_us
        return {"boot_id": self._boot_id, "time_us": time_us}

    def restore(self, saved: State) -> None:
        """Take up what `state` returned in the last run."""
        self._boot_id, self._saved_time_us = saved.get("boot_id"), saved.get("time_us")

    def begin(self, is_late: bool = False) -> None:
        """Tell the transforms what has happened to the node since the last run.

        This comes before any source is read, unless the saved state could only be read late.
        """
        pipeline, now = self._pipeline, now_us()
        if not pipeline.config.has_live_source:
            return
        self._hosts.update(alert.tags["host"] for alert in pipeline.alert_log.firing())
        if any(isinstance(transform, DurableTotals) for transform in pipeline.transforms()):
            self._hosts.add(pipeline.config.host)  # Its jobs must end even if no GPU answers.
        if not is_late and (ahead_us := (self._saved_time_us or 0) - now) > 0:
            self._emit_clock_step(-ahead_us)
            pipeline.latest_sample_us = now
        last_boot_id, self._boot_id = self._boot_id, node.boot_id()
        if last_boot_id and self._boot_id and last_boot_id != self._boot_id:
            values: dict[str, Value] = {"since_us": node.boot_time_us()}
            # The id says that every alert is from before the boot. After a late restore some are
            # from this boot, so the transforms must go by their times.
            if not is_late:
                values["boot_id"] = self._boot_id
            self._emit(events.BOOT, "the node has booted", values)
        # Without this event, a replay would count the time that the agent was down as measured.
        if not is_late and pipeline.has_running_totals():
            self._emit(events.RESTART, "the agent is back", {"since_us": self._started_us})

    def _emit_clock_step(self, step_us: int) -> None:
        way = "forward" if step_us > 0 else "back"
        message = f"the clock was set {way} by {format_duration(round(abs(step_us) / 1e6, 3))}"
        logger.info("%s", message)
        self._emit(events.CLOCK_STEP, message, {"step_us": step_us})

    def _emit(self, name: str, message: str, values: dict[str, Value]) -> None:
        event = events.event_now(name, self._pipeline.config.node_tags, message, values)
        self._pipeline.inject([event])
