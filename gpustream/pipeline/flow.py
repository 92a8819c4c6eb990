"""The way from a source to the commit point, and all the state along it."""

import logging
import time
from collections.abc import Callable

from gpustream import node
from gpustream.pipeline.chain import Chain, Then, advance_to
from gpustream.pipeline.config import Pipeline
from gpustream.pipeline.ledger import Ledger
from gpustream.pipeline.outlets import Outlets
from gpustream.pipeline.store import Position, State, Store
from gpustream.pipeline.troubles import Troubles, resolution
from gpustream.records import Record, Value
from gpustream.sources.base import Source
from gpustream.transforms.base import Transform

logger = logging.getLogger(__name__)


class Flow:
    """Nothing here waits, so whatever is saved is the state between two batches."""

    def __init__(
        self, pipeline: Pipeline, store: Store, on_reader_gone: Callable[[], None]
    ) -> None:
        self._pipeline, self._store = pipeline, store
        self._chain = Chain(pipeline.transforms, "transform/")
        self.ledger = Ledger()
        self.troubles = Troubles(pipeline.host, self.inject)
        self.outlets = Outlets(
            pipeline.branches, self._chain.lag_us, store, self.ledger, on_reader_gone
        )
        self._live_hosts: set[str] = set()
        self._sampled_hosts: set[str] = set()
        self._reached: dict[str, int] = {}
        self._boot_id: str | None = None

    def restore(self) -> None:
        saved = self._store.saved
        for chain in self._chains():
            chain.restore(saved)
        self.ledger.restore(saved)
        sources = {str(source.options.name) for source in self._pipeline.sources}
        self.troubles.restore(self.ledger.active(), sources)
        self._boot_id = saved.get("boot_id")
        self.outlets.restore()

    def begin(self) -> None:
        """Accounts for what has changed since the last run, before any source is read."""
        now, held = _now_us(), {alert.values["alert_id"] for alert in self._own_alerts()}
        for alert in self.ledger.active():
            if alert.values["alert_id"] not in held:
                ended = resolution(alert, now, "removed", "its rule or its source has gone")
                self.outlets.commit([ended], None, None, only=self.ledger.origin(alert))
        if any(source.live for source in self._pipeline.sources):
            self._live_hosts.update(alert.tags["host"] for alert in self.ledger.active())
            before, self._boot_id = self._boot_id, node.boot_id()
            if before and self._boot_id and before != self._boot_id:
                host = self._pipeline.host
                since: dict[str, Value] = {"since_us": node.boot_time_us()}
                tags = {"host": host, "entity": "node", "id": host}
                self.inject([own_event("boot", tags, "the node has booted", since)])

    def state(self) -> State:
        state = self.ledger.state(self._own_alerts()) | {"boot_id": self._boot_id}
        # What no transform of this pipeline owns would only mislead a later one of its name.
        state |= {key: None for key in self._store.saved if key.startswith(("transform/", "sink/"))}
        for chain in self._chains():
            state |= chain.state()
        return state

    def alerts(self) -> list[Record]:
        return self.ledger.active(self._own_alerts())

    def transforms(self) -> list[Transform]:
        return [transform for chain in self._chains() for transform in chain.transforms]

    def take(self, source: Source, records: list[Record], position: Position | None) -> None:
        records = self._tag(records)
        if source.live:
            self._live_hosts.update(record.tags["host"] for record in records)
            self._commit(records, None, position, may_drop=True)
            return
        times = {r.tags["host"]: r.time_us for r in records if r.kind == "sample"}
        self._sampled_hosts.update(times)
        # Events overtake samples, so they tell the time only for a host that has none.
        events = (r for r in records if r.kind == "event")
        times |= {h: r.time_us for r in events if (h := r.tags["host"]) not in self._sampled_hosts}
        self._reached |= times
        # Not the last microsecond itself, which the next batch may have more of.
        self._commit(
            records, advance_to({h: time_us - 1 for h, time_us in times.items()}), position
        )

    def inject(self, records: list[Record]) -> None:
        """The agent's own records, which take the same way as a source's."""
        self._live_hosts.update(r.tags["host"] for r in records if r.tags["entity"] == "component")
        self._commit(self._tag(records), None)

    def tick(self, time_us: int) -> None:
        self._commit([], advance_to(dict.fromkeys(self._live_hosts, time_us)))

    def catch_up(self) -> None:
        """A recording has ended, so its last microsecond is over too."""
        self._commit([], advance_to(self._reached))

    def finish(self) -> None:
        self._commit([], lambda transform, _: transform.finish())

    def _chains(self) -> list[Chain]:
        return [self._chain, *self.outlets.chains()]

    def _own_alerts(self) -> list[Record]:
        raised = (alert for chain in self._chains() for alert in chain.alerts())
        return [*self.troubles.alerts(), *raised]

    def _tag(self, records: list[Record]) -> list[Record]:
        tags = self._pipeline.tags
        return [record.with_tags(tags) for record in records] if tags else records

    def _commit(
        self,
        records: list[Record],
        then: Then,
        position: Position | None = None,
        may_drop: bool = False,
    ) -> None:
        self.outlets.commit(self._chain.process(records, then), then, position, may_drop)


def own_event(name: str, tags: dict[str, str], message: str, more: dict[str, Value]) -> Record:
    values: dict[str, Value] = {"message": message, "action": "none", "count": 1}
    return Record("event", _now_us(), tags | {"event": name, "severity": "info"}, values | more)


def _now_us() -> int:
    return time.time_ns() // 1000
