"""What a sink does. It is a stream, which is handed records, or a view, which looks at them."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import field
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from gpustream.component import Component
from gpustream.errors import GpustreamError
from gpustream.options import Duration, Options, Size, Span, between, not_empty
from gpustream.records import KINDS, Kind, Record, Severity
from gpustream.sinks.current import CurrentState
from gpustream.units import format_duration, format_size


class Retry(GpustreamError):
    """The write may work later; `after` seconds from now at the earliest, if given."""

    def __init__(self, message: str, after: float = 0.0) -> None:
        super().__init__(message)
        self.after = after


class Blocked(Retry):
    """The sink works, but not yet for these records, so the other lane need not wait."""


class Rejected(GpustreamError):
    """These records will never be taken together. Halves are tried, down to single records."""


class ReaderGone(GpustreamError):
    """Nobody wants the output any more, so the run ends."""


class BufferOptions(Options):
    type: Literal["disk", "memory"] | None = None
    """None is `disk` for a remote sink, and for any other keeps only its samples in memory."""
    max_size: Size | None = None


class DeadLetterOptions(Options):
    path: Path | None = None
    max_size: Annotated[Size, between(2048, show=format_size)] = 16 << 20


class OutputOptions(Options):
    name: str | None = None
    records: Annotated[tuple[Kind, ...], not_empty] | None = None
    min_severity: Severity = "info"


class SinkOptions(OutputOptions):
    flush_interval: Annotated[Duration, between(0, 3600, format_duration)] = 1.0
    timeout: Span | None = 10.0
    buffer: BufferOptions = field(default_factory=BufferOptions)
    dead_letter: DeadLetterOptions = field(default_factory=DeadLetterOptions)


class ViewOptions(OutputOptions):
    stale_after: Span | None = None
    """None is a minute, or three of the pipeline's longest interval if that is more."""


class Output(Component):
    options: OutputOptions

    takes_compact: ClassVar[bool] = False
    """Whether a sample's values may be `CompactValues`, and not a dict."""

    def kinds(self) -> tuple[Kind, ...]:
        """The kinds of record that it is given."""
        return self.options.records or KINDS

    async def probe(self, host: str) -> str:
        """For `validate --connect`: raises what is wrong, or says what it found. Writes nothing."""
        return "not tried: it has no way to tell without writing"


class Sink(Output, ABC):
    """One call at a time: `open`, any number of `write`, `close`; and again after a failure.

    Queueing, batching, deadlines and retries are not a sink's business. Any exception but
    `Rejected` is retried, and a call is cancelled at its deadline.
    """

    options: SinkOptions

    is_remote: ClassVar[bool] = True
    """Whether it can be away for long, so that its samples wait on disk."""

    most_at_once: int | None = None
    """The most records that one `write` is given."""

    def view(self) -> "View | None":
        """A companion that sees the present of the same records, as for resending them."""
        return None

    async def open(self) -> None:
        """Connect, if there is anything to connect to."""

    @abstractmethod
    async def write(self, records: list[Record]) -> None:
        """Return only when every record has been accepted."""

    async def close(self) -> None:
        """Called after every `open`, even one that failed. Has two seconds."""


class View(Output, ABC):
    """Serves the present rather than the stream, so nothing is queued for it."""

    options: ViewOptions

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
