"""Lists the waits and deadlines that set the pace of a running agent.

They are gathered in one object so that a test can hand shorter ones to `Agent`. Every value is in
seconds. A wait that only one module knows about stays a constant of that module.
"""

from dataclasses import dataclass

from gpustream.backoff import Backoff

_SOURCE_BACKOFF = Backoff(first=1.0, longest=30.0)
_SINK_BACKOFF = Backoff(first=0.25, longest=5.0)


@dataclass(slots=True)
class Timings:
    tick: float = 1.0
    """The agent advances the transforms' time and checks its own health this often."""
    drain: float = 5.0
    """After a stop, the sinks get this long to take what is still queued."""

    source_backoff: Backoff = _SOURCE_BACKOFF
    """These are the pauses between attempts to open a source that has failed."""
    source_probation: float = 2.0
    """A source must stay open this long before it counts as working again."""

    save_interval: float = 0.9
    """Unsent samples are saved this soon. That leaves time for the save itself, so a kill loses
    less than one second of them."""
    idle_save_interval: float = 4.5
    """The state is saved this often while nothing calls for an earlier save."""
    alert_waits_for_disk: float = 1.0
    """An alert is sent without having been saved if the disk takes longer than this."""
    disk_probation: float = 3.0
    """Saves must succeed for this long before the disk counts as working again."""
    restored_state_warning: float = 3.0
    """`storage_down` fires for this long after the state was restored from its backup. It is
    brief, so that a healthy node is not left drained."""

    checkpoint_interval: float = 10.0
    """Behind Kafka, the state of a busy partition is saved this often. A kill repeats as much."""
    state_wait: float = 10.0
    """A Kafka partition is read without its state if that cannot be read for this long."""

    sink_backoff: Backoff = _SINK_BACKOFF
    """These are the pauses between attempts to write to a sink that is failing."""
    sink_stall: float = 5.0
    """A sink counts as failing once a write has taken this long, or once a record has been set
    aside for this long."""
    sink_relapse_log: float = 5.0
    """After a sink has recovered, its next failure is logged at most this much later."""
    sink_backlog_check: float = 30.0
    """A sink's queue is measured this often, to notice a sink that cannot keep up."""
    sink_down_after: float = 60.0
    """A sink must fail for this long before `sink_down` fires."""
    suspect_write_grace: float = 1.0
    """The retry of a failing record may run this long before a new alert cancels it."""
    give_up_record_after: float = 900.0
    """A record that has been set aside for this long can go to the dead letters."""
    records_lost_quiet: float = 900.0
    """`records_lost` resolves when nothing more has been lost for this long."""
