"""What a sink does. It is a stream, which is handed records, or a view, which looks at them."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import field
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from gpustream.component import Component
from gpustream.errors import GpustreamError, Unproven
from gpustream.options import Duration, Options, Size, Span, between, not_empty
from gpustream.records import KINDS, Kind, Record, Severity
from gpustream.sinks.current import CurrentState
from gpustream.units import format_duration, format_size

FlushInterval = Annotated[Duration, between(0, 3600, format_duration)]


class Retry(GpustreamError):
    """The write may work later; `after` seconds from now at the earliest, if given."""

    def __init__(self, message: str, after: float = 0.0) -> None:
        super().__init__(message)
        self.after = after


class Unavailable(Retry):
    """The server takes nothing just now, whichever records are sent.

    Raise this when no connection could be made, or the answer is about the credentials, the set-up
    or the rate. After a plain `Retry`, the pipeline tries other records to see if one is at fault.
    """


class Blocked(Retry):
    """The sink works, but not yet for this kind of record, so the other kinds need not wait."""


class Rejected(GpustreamError):
    """These records will never be taken together. Halves are tried, down to single records."""


class PartlyRejected(GpustreamError):
    """The server has stored every record of the write except those at `positions`, which count
    from 0. Those will never be taken. This spares the halving that `Rejected` starts."""

    def __init__(self, message: str, positions: Collection[int]) -> None:
        super().__init__(message)
        self.positions = positions


class ReaderGone(GpustreamError):
    """Nobody wants the output any more, so the run ends."""


class BufferOptions(Options):
    type: Literal["disk", "memory"] | None = None
    """Where records wait. Default: `disk`, but `stdout` keeps its samples in memory; `memory`
    behind a `kafka` source."""
    max_size: Size | None = None
    """When the queue is this full, the oldest samples are dropped. Default: `1GiB` with `disk`,
    else `64MiB`, or from `8MiB` to `64MiB` behind a `kafka` source, as the server's pace needs."""


class DeadLetterOptions(Options):
    path: Path | None = None
    """The file. Default: `rejected/<sink>.jsonl` in the state folder; none with no state."""
    max_size: Annotated[Size, between(2048, show=format_size)] = 16 << 20
    """Of the file and `<path>.1` together. The oldest half goes first."""


class OutputOptions(Options):
    name: str | None = None
    """Unique among the sinks; it keys what is stored. Default: the type."""
    records: Annotated[tuple[Kind, ...], not_empty] | None = None
    """The kinds it gets. Default: all; `alert` for `alertmanager` and `webhook`."""
    min_severity: Severity = "info"
    """Leaves out milder events and alerts. Samples have no severity, and pass."""


class SinkOptions(OutputOptions):
    flush_interval: FlushInterval = 1.0
    """The longest that a sample waits for others to join its batch. Other kinds go at once."""
    timeout: Span | None = 10.0
    """The deadline for one connection or write. One that misses it is given twice as long next
    time, and then four times."""
    buffer: BufferOptions = field(default_factory=BufferOptions)
    """Its queue."""
    dead_letter: DeadLetterOptions = field(default_factory=DeadLetterOptions)
    """Where rejected records are kept."""


class ViewOptions(OutputOptions):
    stale_after: Span | None = None
    """The longest that a value is served. It goes sooner, 5 s after it has missed two updates, and
    at once if its GPU is down or released. Default: `1m`, or three of the pipeline's longest
    interval if that is more."""


class Output(Component):
    options: OutputOptions

    def kinds(self) -> tuple[Kind, ...]:
        """The kinds of record that it is given."""
        return self.options.records or KINDS

    async def probe(self, host: str) -> str:
        """For `validate --connect`: raises what is wrong, or says what it found. Writes nothing."""
        raise Unproven("it has no way to tell without writing")


class Sink(Output, ABC):
    """One call at a time: `open`, any number of `write`, `close`; and again after a failure.

    Queueing, batching, deadlines and retries are not a sink's business. Any exception but
    `Rejected` is retried, and a call is cancelled at its deadline.
    """

    options: SinkOptions

    is_remote: ClassVar[bool] = True
    """Whether it can be away for long, so that its samples wait on disk and its batches grow."""

    most_at_once: int | None = None
    """The most records that one `write` is given."""

    keeps_strict_order: ClassVar[bool] = False
    """Whether a record that keeps failing holds up those behind it. Set this if readers rely on
    the order of the whole stream, and no failure can be the fault of one record."""

    ping_interval: ClassVar[float | None] = None
    """After this many seconds with nothing to write, `ping` is called."""

    def view(self) -> "View | None":
        """A companion that sees the present of the same records, as for resending them."""
        return None

    async def open(self) -> None:
        """Connect, if there is anything to connect to."""

    @abstractmethod
    async def write(self, records: list[Record]) -> None:
        """Return only when every record has been accepted."""

    async def ping(self) -> None:
        """Raise if the server cannot be reached, so that this is known before an alert needs it."""

    async def close(self) -> None:
        """Called after every `open`, even one that failed. Has two seconds."""


class View(Output, ABC):
    """Serves the present rather than the stream, so nothing is queued for it."""

    options: ViewOptions

    problem: str | None = None
    """Why it cannot do its work just now. A view that handles its own errors sets and clears this,
    which `status` shows and `sink_down` goes by."""

    def claim(self, stack: ExitStack) -> None:
        """At the agent's start, not at a reload: take a port, or raise GpustreamError to exit."""

    def reclaim(self, stack: ExitStack) -> None:
        """Before a reload, which GpustreamError refuses. `stack` is closed only then."""

    def inherit(self, old: "View") -> None:
        """At a reload: carry on from the view that had this name."""

    def observe(self, records: list[Record]) -> None:
        """Each of its records as it passes, for what has to be counted. It must not wait."""

    @abstractmethod
    async def serve(self, current: CurrentState) -> None:
        """Runs until cancelled. Called again, after a pause, if it raises."""
