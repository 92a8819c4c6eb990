"""Defines the contract between the pipeline and a sink, whether it is built in or a plugin.

There are two kinds of sink. A `Sink` is handed every record, in batches, and writes them somewhere.
A `View` serves the present state to whoever asks, as `prometheus` does, and has no queue.

A `Sink` only connects, writes and closes. The pipeline owns its queue, batching, deadlines, retries
and dead letters, and the sink steers those by what `write` raises:

| `write` | What the pipeline does |
|---|---|
| Returns | It counts the records as written, and removes them from the queue |
| `Retry`, or any exception not listed here | It closes the sink, pauses, reopens it and retries |
| `Unavailable` | The same, but it does not suspect any record |
| `Blocked` | It holds back these records' lane for a while, and writes the other lanes |
| `Rejected` | It halves the batch until the bad records are alone, and rejects those |
| `PartlyRejected` | It rejects the records named, and counts the rest as written |
| `ReaderGone` | It ends the run |

A rejected record is counted, logged and kept in the dead letters. An exception's text is shown in
the log and in `gpustream status`, so it should say what is wrong, and must hold no secret.

All methods run on the agent's event loop, so blocking work belongs in a thread. Records are shared
with other sinks, and must not be changed.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import field
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from gpustream.component import Component
from gpustream.errors import GpustreamError, Unproven
from gpustream.options import Duration, Options, Size, Span, between, not_empty
from gpustream.records import USUAL_KINDS, Kind, Record, Severity
from gpustream.sinks.current import CurrentState
from gpustream.units import format_duration, format_size

FlushInterval = Annotated[Duration, between(0, 3600, format_duration)]


class Retry(GpustreamError):
    """The write failed, but may work later.

    If `after` is given, the pipeline waits at least that many seconds, up to ten minutes. If one
    record keeps failing while others are written, it is set aside and in the end rejected.
    """

    def __init__(self, message: str, after: float = 0.0) -> None:
        super().__init__(message)
        self.after = after


class Unavailable(Retry):
    """The server accepts nothing at present, whichever records are sent.

    Raise this when no connection could be made, or when the answer is about the credentials, the
    set-up or the rate. The records then wait in the queue. After a plain `Retry`, by contrast, the
    pipeline tries other records to see whether one is at fault.
    """


class Blocked(Retry):
    """The sink works, but cannot yet take this kind of record, as when its topic is missing.

    The sink stays open. The queue has separate lanes for samples, events and alerts, and only this
    batch's lane waits.
    """


class Rejected(GpustreamError):
    """At least one of these records will never be accepted, so retrying the batch is useless.

    The pipeline writes each half of the batch, and so on down to single records. Any record that
    the failed write did store is therefore sent twice.
    """


class PartlyRejected(GpustreamError):
    """The server has stored every record of the write, except some that it will never accept.

    `positions` gives their indexes in the batch, counting from 0. Prefer this to `Rejected` when
    the server names the bad records, since nothing has to be sent again.
    """

    def __init__(self, message: str, positions: Collection[int]) -> None:
        super().__init__(message)
        self.positions = positions


class ReaderGone(GpustreamError):
    """The reader of the output has gone, as when stdout's pipe is closed, so the run ends."""


class BufferOptions(Options):
    """These options say where a sink's queue is kept, and how large it may grow."""

    type: Literal["disk", "memory"] | None = None
    """Where records wait. Default: `disk`, but `stdout` keeps its samples in memory; `memory`
    behind a `kafka` source."""
    max_size: Size | None = None
    """The size at which the queue is full, and its oldest samples are dropped. Default: `1GiB` with
    `disk`, else `64MiB`. In a replay or behind a `kafka` source it is from `8MiB` to `64MiB`, as
    the server's speed needs."""


class DeadLetterOptions(Options):
    """These options say where the records that a sink rejects are kept."""

    path: Path | None = None
    """The file for rejected records. Default: `rejected/<sink>.jsonl` in the state folder, or none
    if no state is kept."""
    max_size: Annotated[Size, between(2048, show=format_size)] = 16 << 20
    """The largest size of the file and `<path>.1` together. The older half is deleted first."""


class OutputOptions(Options):
    """Every sink and view has these options, which name it and choose its records."""

    name: str | None = None
    """The sink's name, which must be unique among the sinks. Its queue is stored under this name.
    Default: the type."""
    records: Annotated[tuple[Kind, ...], not_empty] | None = None
    """The kinds of record that the sink gets. Default: only `alert` for `alertmanager` and
    `webhook`, all for `kafka` as JSON, and otherwise all but `heartbeat`."""
    min_severity: Severity = "info"
    """The lowest severity of the events and alerts that the sink gets. Samples have no severity,
    and always pass."""


class SinkOptions(OutputOptions):
    """This is the base class of a `Sink`'s options. The pipeline applies these options itself."""

    flush_interval: FlushInterval = 1.0
    """The longest that a sample waits for others to join its batch. Other kinds of record are sent
    at once."""
    timeout: Span | None = 10.0
    """The deadline for one connection or write. After a miss it is doubled, and then doubled once
    more."""
    buffer: BufferOptions = field(default_factory=BufferOptions)
    """Where the sink's queue is kept, and its size."""
    dead_letter: DeadLetterOptions = field(default_factory=DeadLetterOptions)
    """Where rejected records are kept."""


class ViewOptions(OutputOptions):
    """This is the base class of a `View`'s options. The pipeline applies these options itself."""

    stale_after: Span | None = None
    """The longest that a value is served. It is dropped sooner, 5 s after it has missed two
    updates, and at once if its GPU is down or released. Default: `1m`, or three times the
    pipeline's longest interval if that is more."""


class Output(Component):
    """This is what `Sink` and `View` have in common. A plugin subclasses one of those two."""

    options: OutputOptions

    feeds_other_pipelines: ClassVar[bool] = False
    """Built-in sinks set this if their readers get heartbeats and judge for themselves which
    alerts are over. A copy does not send them its own conclusions about other agents' alerts."""

    pages: ClassVar[bool] = False
    """Set this if the sink notifies people. It then does not get the alerts that are silenced."""

    sends_message_per_alert: ClassVar[bool] = False
    """Set this if a sink that pages has no grouping of its own. The server then sends it the same
    alert on many GPUs as one, and at most one alert a second."""

    wants_node_silenced: bool | None = False
    """The `kubernetes` sink sets this while its node is to be silenced, or to None if it cannot
    tell."""

    largest_record_bytes: int = sys.maxsize
    """A heartbeat is cut down to fit in this size."""

    def kinds(self) -> tuple[Kind, ...]:
        """Return the kinds of record that the sink is to be given.

        Override this to change the default for when the `records` option is left out.
        """
        return self.options.records or USUAL_KINDS

    def choose(self, records: list[Record]) -> list[Record]:
        """Return those of the records that the sink wants. Only built-in sinks override this."""
        return records

    async def check_for_cordon(self) -> None:
        """Bring `wants_node_silenced` up to date. Only the `kubernetes` sink overrides this."""

    def takes_input(self) -> bool:
        """Return whether `choose` lets through any record that a source has read."""
        return True

    async def probe(self, host: str) -> str:
        """Test the connection for `gpustream validate --connect`, without writing any record.

        Return a short phrase that says what was found. Raise `Unproven` if the test cannot tell,
        and any other exception to say what is wrong. `host` is the pipeline's host name. Neither
        `open` nor `close` is called around this, so it must clean up after itself.
        """
        raise Unproven("it has no way to tell without writing")


class Sink(Output, ABC):
    """A subclass of this writes batches of records to a destination. It must implement `write`.

    The pipeline makes one call at a time, so a sink needs no locks. It calls `open`, then `write`
    and `ping` any number of times, and then `close`. After a failure it starts again with `open`,
    on the same object. A reload makes a new object, which takes over the queue.

    Each call is cancelled if it outlasts its deadline, which the `timeout` option sets, and that
    counts as a `Retry`. A write that failed or was cancelled is repeated, as is one that a crash
    interrupted, so the destination can get a record more than once.
    """

    options: SinkOptions

    is_remote: ClassVar[bool] = True
    """Set this to False if the sink writes on this machine. A remote destination can be away for
    long, so its samples wait on disk by default, and its batches grow if it is slow."""

    most_at_once: int | None = None
    """One `write` is given at most this many records. With None, the pipeline chooses."""

    keeps_strict_order: ClassVar[bool] = False
    """If this is true, a record that keeps failing holds up those behind it, and is never set
    aside. Set it if readers rely on the order of the whole stream, and no failure can be the fault
    of one record."""

    ping_interval: ClassVar[float | None] = None
    """If this is set, `ping` is called after about this many seconds with nothing to write."""

    def view(self) -> "View | None":
        """Return a companion view, or None if the sink needs none.

        The view is shown the same records as the sink, but at once, without waiting in the queue.
        Its `serve` runs concurrently with the sink's calls. `alertmanager` uses one to resend the
        alerts that are firing.
        """
        return None

    async def open(self) -> None:
        """Connect to the destination, if there is anything to connect to.

        If this raises, the pipeline calls `close`, pauses, and tries again.
        """

    @abstractmethod
    async def write(self, records: list[Record]) -> None:
        """Write a batch, and return only when the destination has accepted every record.

        The pipeline then forgets the records, so a sink must not keep them in a buffer of its own.
        The batch is never empty. Records of one kind come in order, but alerts and events can
        overtake samples. The module's docstring says what to raise when the write fails.
        """

    async def ping(self) -> None:
        """Raise if the destination cannot be reached, so that an outage is known before an alert is
        held up by it.

        This is called only if `ping_interval` is set. A new alert may cancel it.
        """

    async def close(self) -> None:
        """Release whatever `open` acquired.

        This is called after every `open`, even one that failed. It is cancelled after two seconds,
        and any exception from it is ignored.
        """


class View(Output, ABC):
    """A subclass of this serves the present state of the GPUs. It must implement `serve`.

    Nothing is queued or retried for a view. The pipeline keeps a `CurrentState` up to date with the
    view's records, and the view reads that when it needs to.

    At the agent's start the pipeline calls `claim`, and then runs `serve`. A reload makes a new
    object, and calls its `reclaim` and `inherit`. The new view's `serve` begins once the old view's
    has been cancelled and has ended.
    """

    options: ViewOptions

    problem: str | None = None
    """This says why the view cannot do its work at present. A view that handles its own errors sets
    it, and clears it when it recovers. `gpustream status` shows it, and it raises `sink_down`."""

    def claim(self, stack: ExitStack) -> None:
        """Acquire what the view cannot work without, such as a port, when the agent starts.

        Raise GpustreamError to make the agent exit. `stack` is closed when the run ends.
        """

    def reclaim(self, stack: ExitStack) -> None:
        """Acquire what the view cannot work without, before a reload is applied.

        Raise GpustreamError to refuse the reload. The old view is still serving at this point.
        `stack` is closed only if the reload is refused, so otherwise the view must release these
        resources itself, when `serve` ends.
        """

    def inherit(self, old: "View") -> None:
        """Take over any state, such as counts, from the view that had this name before a reload.

        `old` may be of another class.
        """

    def observe(self, records: list[Record]) -> None:
        """Look at the view's records as they pass, for example to count events.

        The whole pipeline waits for this, so it must be quick. An exception from it is only logged.
        """

    def forget(self, hosts: Collection[str]) -> None:
        """Drop what the view remembers of these hosts, as another Kafka consumer has them now."""

    @abstractmethod
    async def serve(self, current: CurrentState) -> None:
        """Serve `current` until cancelled.

        If this raises, the error is reported as the view's problem, and `serve` is called again
        after a pause.
        """
