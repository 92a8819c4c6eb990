"""Names the control events, which tell transforms how to read the rest of the stream.

A transform sees only records, so whatever else it must know reaches it as an event. That is why a
replay gives the same alerts as the live run did. Control events pass every filter. This table says
what each one obliges a transform that keeps state to do.

| Event | What has happened | What a transform must do |
|---|---|---|
| `boot` | The node has rebooted | Expect counters to start again, and end what a reboot ends |
| `restart` | The agent was down until `since_us` | Do not count that time as measured |
| `clock_step` | The wall clock was set, by `step_us` | Shift stored times, or start afresh |
| `release` | An operator has taken the GPUs, to reset them | Do not treat silence as a fault |
| `resume` | The agent has the GPUs again | Compute nothing across the gap |
| `clear` | An operator has cleared the alert `alert_id` | Resolve it, unless it still holds |
| `started` | A driver or a GPU has started after it failed to | Resolve that failure's alert |
| `inventory` | A GPU is `missing`, or is `forgotten` | Expect the GPU, or stop expecting it |
| `silence`, `silence_end` | An operator has silenced pages, or that is over | Nothing |
| `job_start`, `job_stop` | A job has taken or left its GPUs | Begin or end what is kept for it |

`gpustream.jobs.job_events` builds the two job events.
"""

from gpustream.node import now_us
from gpustream.records import Record, Value

BOOT = "boot"
RESTART = "restart"
CLOCK_STEP = "clock_step"
RELEASE = "release"
RESUME = "resume"
CLEAR = "clear"
STARTED = "started"
INVENTORY = "inventory"
JOB_START = "job_start"
JOB_STOP = "job_stop"
SILENCE = "silence"
SILENCE_END = "silence_end"

CONTROL_EVENTS = frozenset(
    {BOOT, RESTART, CLOCK_STEP, RELEASE, RESUME, CLEAR, STARTED, INVENTORY, JOB_START, JOB_STOP}
    | {SILENCE, SILENCE_END}
)


def info_event(
    time_us: int, name: str, tags: dict[str, str], message: str, more: dict[str, Value]
) -> Record:
    """Return an event that reports no fault. `more` holds its values besides the message."""
    values: dict[str, Value] = {"message": message, "action": "none", "count": 1}
    return Record("event", time_us, tags | {"event": name, "severity": "info"}, values | more)


def event_now(name: str, tags: dict[str, str], message: str, more: dict[str, Value]) -> Record:
    """Return an `info_event` that is stamped with the present time."""
    return info_event(now_us(), name, tags, message, more)


def clock_step_of(record: Record) -> int | None:
    """Return the microseconds by which the clock was set, if this is a `clock_step` event."""
    step_us = record.values.get("step_us") if record.tags.get("event") == CLOCK_STEP else None
    return step_us if isinstance(step_us, int) else None
