"""The way from a source to the commit point, and all the state along it."""

import logging
from collections.abc import Callable, Collection

import msgspec

from gpustream import node
from gpustream.alerts.agent_alerts import AgentAlerts, resolution
from gpustream.alerts.engine import RuleTransform
from gpustream.alerts.log import AlertLog
from gpustream.config.loader import PipelineConfig
from gpustream.config.registry import is_built_in
from gpustream.node import now_us
from gpustream.records import Kind, PartitionTime, Record, Value, info_event
from gpustream.runtime.chain import Then, TransformChain, TransformErrors, advance_to
from gpustream.runtime.inputs.partitioned import PartitionedInput
from gpustream.runtime.inputs.wall_clock import WallClock
from gpustream.runtime.sink_set import SinkSet
from gpustream.runtime.state_matching import inherited_keys, stored_types
from gpustream.sources.base import Batch, Source
from gpustream.storage.store import Position, State, Store
from gpustream.transforms.aggregate import open_windows
from gpustream.transforms.base import DurableTotals, Transform
from gpustream.transforms.health.transform import Health
from gpustream.transforms.jobs.transform import final_records
from gpustream.units import format_duration, microseconds

logger = logging.getLogger(__name__)

# A poll takes at most this long to arrive from a driver process. An older timestamp is not counted
# as waiting time.
_OLDEST_SECONDS = 0.8


class Pipeline:
    """Nothing here waits, so whatever is saved is the state between two batches."""

    def __init__(
        self, pipeline: PipelineConfig, store: Store, on_reader_gone: Callable[[], None]
    ) -> None:
        self.pipeline, self._store = pipeline, store
        self.ledger = AlertLog()
        self.troubles = AgentAlerts(pipeline.host, pipeline.tags, self.inject, self.ledger.active)
        self.outlets = SinkSet(store, self.ledger, on_reader_gone)
        self._chain, *self._branch_chains = _chains_of(pipeline)
        self.outlets.configure(pipeline, self._branch_chains)
        self.fleet = PartitionedInput(self)
        self._stale_keys: set[str] = set()
        self._abandoned: State = {}
        """What an earlier run saved for transforms that have gone since."""
        self._live_hosts: set[str] = set()
        self._sampled_hosts: set[str] = set()
        self._reached: dict[str, int] = {}
        self._boot_id: str | None = None
        self._has_begun = self._is_settled = False
        self._clock = WallClock()
        self._sampled_us, self._started_us = 0, now_us()
        self.node_tags = {"host": pipeline.host, "entity": "node", "id": pipeline.host}

    def restore(self) -> None:
        """From what the store has read: at the start, or later if the disk failed then."""
        saved = {} if self.pipeline.is_fleet else self._store.saved
        keys = inherited_keys(self._chains(), types := stored_types(saved))
        taken = {key for own in keys.values() for key in own}
        self._abandoned = {key: saved[key] for key in types if key not in taken}
        if self._has_begun:  # only the built-in rules can add an old state to what they have now
            keys = {one: own for one, own in keys.items() if isinstance(one, RuleTransform)}
        for chain in self._chains():
            chain.restore(saved, keys)
        self._stale_keys.update(key for key in saved if key.startswith(("transform/", "sink/")))
        self.ledger.restore(saved)
        self.troubles.restore(self.ledger.active())
        self._boot_id = saved.get("boot_id")
        self._note_origins()
        self.outlets.review()
        if self._has_begun:
            self.begin()

    def begin(self) -> None:
        """Accounts for what has changed since the last run, before any source is read."""
        is_late, self._has_begun = self._has_begun, True
        now = now_us()
        self.end_orphans()
        self._finish_abandoned_windows()
        if not any(source.live for source in self.pipeline.sources):
            return
        self._live_hosts.update(alert.tags["host"] for alert in self.ledger.active())
        if any(isinstance(one, DurableTotals) for one in self.transforms()):
            self._live_hosts.add(self.pipeline.host)  # its jobs must end though no GPU answers
        if not is_late and (ahead_us := self._store.saved.get("time_us", 0) - now) > 0:
            self._note_step(-ahead_us)
            self._sampled_us = now
        before, self._boot_id = self._boot_id, node.boot_id()
        if before and self._boot_id and before != self._boot_id:
            values: dict[str, Value] = {"since_us": node.boot_time_us()}
            if not is_late:  # else some alerts are this boot's, and times must tell which
                values["boot_id"] = self._boot_id
            self.inject([own_event("boot", self.node_tags, "the node has booted", values)])
        if not is_late and self.is_pressing():  # or a replay would bridge the time it was down
            values = {"since_us": self._started_us}
            self.inject([own_event("restart", self.node_tags, "the agent is back", values)])

    def reconfigure(self, pipeline: PipelineConfig) -> None:
        """Transforms that have not changed carry on; others take up the state of their name."""
        self.ledger.adopt(self._own_alerts())
        chains, old = _chains_of(pipeline), {chain.key: chain for chain in self._chains()}
        kept = [one for c in chains if c.key in old for one in c.carry_over(old[c.key])]
        old_transforms = {c.key_of(one): one for c in old.values() for one in c.transforms}
        keys = inherited_keys(chains, {key: one.stored_as for key, one in old_transforms.items()})
        succeeded = set()
        for one, predecessor in (
            (one, old_transforms[key]) for one, own in keys.items() for key in own
        ):
            succeeded.add(predecessor)
            if isinstance(one, RuleTransform) and isinstance(predecessor, RuleTransform):
                one.inherit(predecessor)

        def end(one: Transform, _: int) -> list[Record]:
            if one in succeeded:
                return [] if one in kept else one.suspend(0)
            return one.dismiss() if isinstance(one, DurableTotals) else one.finish()

        self.commit([], end)
        state = {key: value for chain in self._chains() for key, value in chain.state().items()}
        self._stale_keys.update(state)
        state = msgspec.json.decode(msgspec.json.encode(state))
        for chain in chains:
            chain.restore(state, {one: own for one, own in keys.items() if one not in kept})
        self.pipeline, self.troubles.tags = pipeline, pipeline.tags
        self._chain, *self._branch_chains = chains
        self._note_origins()
        self.outlets.configure(pipeline, self._branch_chains)
        self.end_orphans()

    def end_orphans(self) -> None:
        """Resolves the agent's alerts that nothing in the pipeline would."""
        sources = {str(source.options.name) for source in self.pipeline.sources}
        tuned = (one.options.agent_rules() for one in self.transforms() if isinstance(one, Health))
        sinks = {route.name for route in self.outlets.routes}
        self.troubles.configure({k: v for own in tuned for k, v in own.items()}, sources, sinks)
        self.fleet.keep_sources(sources)
        for alert in self.ledger.orphans(self._own_alerts()):
            ended = resolution(alert, now_us(), "removed", "the pipeline no longer keeps it")
            self.outlets.end_alert(ended)

    def state(self) -> State:
        self._is_settled = True
        state = self.ledger.state(self._own_alerts()) | {"boot_id": self._boot_id}
        state["time_us"] = self._sampled_us or self._store.saved.get("time_us")
        # What no transform of this pipeline owns would only mislead a later one of its name.
        state |= dict.fromkeys(self._stale_keys)
        for chain in self._chains():
            state |= chain.state()
        return state

    def pressing_state(self) -> State:
        """The part that cannot lag."""
        return {key: v for c in self._chains() for key, v in c.state(only_pressing=True).items()}

    def can_lag(self) -> bool:
        """Whether the state may be saved less often than the queues, as it holds no records."""
        transforms = self.transforms()
        return self._is_settled and all(is_built_in(one) and not one.lag_us for one in transforms)

    def note_unrecorded_change(self) -> None:
        """Make the next save write the whole state.

        Call this after a change that emitted no record.
        """
        self._is_settled = False

    def is_pressing(self) -> bool:
        return any(isinstance(one, DurableTotals) and one.is_busy() for one in self.transforms())

    def alerts(self) -> list[Record]:
        return self.ledger.active(self._own_alerts())

    def transforms(self) -> list[Transform]:
        return [transform for chain in self._chains() for transform in chain.transforms]

    def filters_out(self, alert: Record) -> bool:
        return self._chain.filters_out(alert)

    def transform_errors(self) -> list[TransformErrors]:
        return [one for chain in self._chains() for one in chain.transform_errors()]

    def hold_us(self) -> int:
        """How long after a sample's time a window may still hold it."""
        windows = (microseconds(one.interval) for one in self.transforms())
        return max(chain.lag_us for chain in self._chains()) + max(windows, default=0)

    def take(self, source: Source, batch: Batch, acknowledge: Callable[[object], None]) -> None:
        if batch.turn:
            self.fleet.take(str(source.options.name), batch.records, batch.turn, acknowledge)
            return
        position = None if batch.position is None else Position(batch.position, acknowledge)
        records = self._tag(batch.records)
        if source.live:
            self.note_clock()
            records = self._clock.adjust(records)
            self._live_hosts.update(record.tags["host"] for record in records)
        if records and records[-1].kind == "sample":
            self._sampled_us = records[-1].time_us
        if source.live:
            # A kill may lose one second of samples, measured from the poll and not from its
            # arrival.
            age = min((now_us() - records[0].time_us) / 1e6, _OLDEST_SECONDS) if records else 0
            self.commit(records, None, position, not self.pipeline.is_fleet, age=max(age, 0))
            return
        times = {r.tags["host"]: r.time_us for r in records if r.kind == "sample"}
        self._sampled_hosts.update(times)
        # Events overtake samples, so they tell the time only for a host that has none.
        events = (r for r in records if r.kind == "event")
        times |= {h: r.time_us for r in events if (h := r.tags["host"]) not in self._sampled_hosts}
        self._reached |= times
        # Not the last microsecond itself, which the next batch may have more of.
        self.commit(records, advance_to({h: time_us - 1 for h, time_us in times.items()}), position)

    def inject(self, records: list[Record]) -> None:
        """The agent's own records, which take the same way as a source's."""
        self._live_hosts.update(r.tags["host"] for r in records if r.tags["entity"] == "component")
        self.commit(
            [r if r.kind == "alert" else r.with_tags(self.pipeline.tags) for r in records], None
        )

    def tick(self, seconds_ago: float) -> None:
        """Every live sample from before then has been taken."""
        if self._live_hosts:
            self.note_clock()
            time_us = now_us() - microseconds(seconds_ago)
            hosts = (host for host in self._live_hosts if not self.fleet.is_sampled(host))
            self.commit([], advance_to(dict.fromkeys(hosts, time_us)))
        self.outlets.refresh(self.alerts)

    def note_clock(self) -> None:
        """Tells the transforms if it has been set."""
        self._note_step(self._clock.step_us())

    def catch_up(self) -> None:
        """A recording has ended, so its last microsecond is over too."""
        self.commit([], advance_to(self._reached))

    def forget(self, hosts: Collection[str], alert_ids: Collection[Value]) -> None:
        """Without a word, as they are no longer this copy's to speak of."""
        for chain in self._chains():
            chain.forget(hosts)
        self.outlets.forget(hosts, alert_ids)

    def finish(self) -> None:
        self.fleet.keep_sources(())  # the next owner fills the windows that are open
        if self.pipeline.is_fleet:  # which will not remember
            self.troubles.end_all("this copy has stopped")
        is_live = any(one.live and not one.is_auxiliary for one in self.pipeline.sources)
        if is_live and self._store.folder and not self._store.problem:
            self.commit([], lambda transform, _: transform.suspend(now_us()))
        else:
            self.commit([], lambda transform, _: transform.finish())

    def _finish_abandoned_windows(self) -> None:
        for key, saved in self._abandoned.items():
            sink = key.split("/")[1] if key.startswith("sink/") else ""
            if records := open_windows(saved) or final_records(self._store.saved, key):
                self.outlets.commit(records, None, None, only=sink)

    def _note_origins(self) -> None:
        names = ["", *(str(branch.sink.options.name) for branch in self.pipeline.branches)]
        for name, chain in zip(names, self._chains(), strict=True):
            self.ledger.move(chain.alerts(), name)

    def _note_step(self, step_us: int) -> None:
        if step_us:
            way = "forward" if step_us > 0 else "back"
            message = f"the clock was set {way} by {format_duration(round(abs(step_us) / 1e6, 3))}"
            logger.info("%s", message)
            self.inject([own_event("clock_step", self.node_tags, message, {"step_us": step_us})])

    def _chains(self) -> list[TransformChain]:
        return [self._chain, *self._branch_chains]

    def _own_alerts(self) -> list[Record]:
        raised = (alert for chain in self._chains() for alert in chain.alerts())
        return [*self.troubles.alerts(), *raised]

    def _tag(self, records: list[Record]) -> list[Record]:
        tags = self.pipeline.tags
        return [record.with_tags(tags) for record in records] if tags else records

    def commit(
        self,
        records: list[Record],
        then: Then,
        position: Position | None = None,
        may_drop: bool = False,
        muted: tuple[Kind, ...] = (),
        clock: PartitionTime | None = None,
        age: float = 0.0,
    ) -> None:
        """Takes records through the transforms to the sinks."""
        if clock:
            for chain in self._chains():
                chain.turn_to(clock)
        self.outlets.note_input(records)
        output = self._chain.process(records, then)
        # An event changes the state though no sink wants it.
        self._is_settled &= len(output) == len(records) and all(r.kind == "sample" for r in records)
        withheld = self._chain.withheld
        self.outlets.commit(output, then, position, may_drop, "", muted, age, withheld)


def _chains_of(pipeline: PipelineConfig) -> list[TransformChain]:
    """The pipeline's own, then each sink's."""
    trunk = TransformChain(pipeline.transforms, "transform/")
    chains = [
        TransformChain(branch.transforms, f"sink/{branch.sink.options.name}/", trunk.lag_us)
        for branch in pipeline.branches
    ]
    for chain in chains:
        chain.upstream = trunk
    return [trunk, *chains]


def own_event(name: str, tags: dict[str, str], message: str, more: dict[str, Value]) -> Record:
    return info_event(now_us(), name, tags, message, more)
