"""Defines what the server needs from the pipeline that it runs in."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

from gpustream.alerts.silences import Silence
from gpustream.records import Kind, Record


class SinkInfo(NamedTuple):
    """This is what the server must know of one of the pipeline's sinks."""

    name: str
    kinds: frozenset[Kind]
    pages: bool
    sends_message_per_alert: bool
    accepts: Callable[[Record], bool]
    """This says whether the filters and `min_severity` let a record through to the sink."""


class PipelineLink(Protocol):
    """The runtime implements this."""

    @property
    def host(self) -> str:
        """This is the `host` tag of the pipeline's records about itself."""

    @property
    def last_number(self) -> int:
        """This is the number of the last record of the outbox that the sinks' queues have had."""

    def on_call_guide(self) -> str:
        """Return where the on-call guide is, which the server's own alerts link to."""

    def sinks(self) -> list[SinkInfo]:
        """Return the sinks that are running now."""

    async def queue(self, records: Mapping[str, list[Record]], last_number: int) -> bool:
        """Put each sink's records in its queue, and return whether the queues have been saved."""

    def show_firing(self, alerts: Mapping[str, list[Record]]) -> None:
        """Remind each sink's view of the alerts that the sink has been sent already."""

    def own_alerts(self) -> list[Record]:
        """Return the pipeline's firing alerts about itself, such as `sink_down`."""

    def resolution_of(self, own_alert: Record) -> Record | None:
        """Return the record that has ended one of those alerts, if it is known."""

    def silence_own_alerts(self, silences: Iterable[Silence]) -> None:
        """Apply these silences, and no others, to the pipeline's alerts about itself."""

    def report_storage(self, problem: str | None) -> None:
        """Raise `storage_down` for the server's database, or resolve it."""

    def status_samples(self) -> list[Record]:
        """Return the samples that `gpustream status` shows."""
