"""Takes each batch of records through the transforms and into the queue of every sink.

Every batch enters through `Pipeline.commit`. That never waits, so a save always falls between two
batches, and finds the transforms' state and the queues in agreement. The pipeline never calls a
source. The classes in `inputs/` call the pipeline, and they decide how time advances.
"""

from typing import TYPE_CHECKING, TypeVar, cast

import msgspec

from gpustream.alerts.agent_alerts import AgentAlerts
from gpustream.alerts.log import AlertLog, LoggedAlert
from gpustream.alerts.record import resolution
from gpustream.alerts.rules import RuleSettings
from gpustream.compact import expanded
from gpustream.config.model import PipelineConfig
from gpustream.config.registry import is_built_in
from gpustream.node import now_us
from gpustream.recorder.flight_recorder import FlightRecorder
from gpustream.records import Record
from gpustream.runtime.chain import TransformChain, TransformErrors
from gpustream.runtime.sink_set import PLAIN, CommitOptions, SinkSet
from gpustream.runtime.state_matching import (
    PIPELINE_PREFIX,
    SINK_PREFIX,
    inherited_keys,
    stored_types,
)
from gpustream.runtime.steps import Retire, Step, uses_time
from gpustream.storage.store import State
from gpustream.transforms.base import Transform
from gpustream.transforms.capabilities import DurableTotals, RuleTransform
from gpustream.transforms.health.transform import Health
from gpustream.units import microseconds

if TYPE_CHECKING:
    from gpustream.transforms.jobs.transform import Jobs

_Kind = TypeVar("_Kind")


class Pipeline:
    """This holds the running transforms, the sinks, and the alerts that have come out."""

    def __init__(self, config: PipelineConfig, sinks: SinkSet, alert_log: AlertLog) -> None:
        self.config, self.sinks, self.alert_log = config, sinks, alert_log
        alert_log.on_call_guide = config.on_call_guide
        self.agent_alerts = AgentAlerts(config.host, config.tags, self.inject, alert_log.firing)
        self.hosts_of_agent_alerts: set[str] = set()
        """Time must advance for these hosts even if no source gives samples of them."""
        self.latest_sample_us = 0
        self.recorder: FlightRecorder | None = None
        if config.is_live_agent:
            self.recorder = FlightRecorder(config.host, self.running_jobs)
            alert_log.context_of = self.recorder.context_of
            alert_log.add_listener(self.recorder.note_alert)
        self._chains = _build_chains(config)
        """The pipeline's own chain comes first, and then that of each sink."""
        sinks.configure(config, self._chains[1:])
        self._stale_keys: set[str] = set()
        """These keys of the saved state are deleted at the next save, unless they are in use."""
        self._ownerless: State = {}
        """An earlier run saved this for transforms that the pipeline no longer has."""
        self._only_samples_since_save = False
        """Nothing but samples, passed on one for one, has come since the last whole save."""

    def commit(
        self, records: list[Record], step: Step | None = None, options: CommitOptions = PLAIN
    ) -> None:
        """Run the records, and then `step`, through the transforms, and queue what comes out."""
        chain = self._chains[0]
        if records and records[-1].kind == "sample":
            self.latest_sample_us = records[-1].time_us
        self.sinks.note_input(records)
        if self.recorder and records:
            self.recorder.add(records)
        output = chain.process(records, step)
        # This looks at the input too, since an event changes the state even if it is filtered out.
        if self._only_samples_since_save:
            is_plain = len(output) == len(records) and all(r.kind == "sample" for r in records)
            self._only_samples_since_save = is_plain
        self.sinks.commit(output, step, options, chain.withheld)

    def inject(self, records: list[Record]) -> None:
        """Commit events and alerts that the agent itself has made."""
        for record in records:
            if record.tags["entity"] == "component":
                self.hosts_of_agent_alerts.add(record.tags["host"])
        # An alert has had the tags since it fired, and its resolution must have the same ones.
        tags = self.config.tags
        self.commit([each if each.kind == "alert" else each.with_tags(tags) for each in records])

    def note_relayed(self, records: list[Record]) -> None:
        """Note the alerts among a source's records, so that they are passed on unchanged."""
        alerts = (record for record in records if record.kind == "alert")
        self.alert_log.relayed_ids = {alert.values.get("alert_id", "") for alert in alerts}

    def add_tags(self, records: list[Record]) -> list[Record]:
        """Return a source's records with the pipeline's `tags` added."""
        tags = self.config.tags
        return [record.with_tags(tags) for record in records] if tags else records

    def expand_if_needed(self, records: list[Record]) -> list[Record]:
        """Turn `CompactValues` into dicts, unless everything that samples pass takes them."""
        if self.sinks.takes_compact() and all(each.takes_compact for each in self.transforms()):
            return records
        return expanded(records)

    def transforms(self) -> list[Transform]:
        """Return the pipeline's own transforms, and then those of each sink."""
        return [transform for chain in self._chains for transform in chain.transforms]

    @property
    def shared_chain(self) -> TransformChain:
        """This is the chain of the pipeline's own transforms."""
        return self._chains[0]

    def shared_transforms(self) -> list[Transform]:
        """Return only the pipeline's own transforms, which the records of every sink pass."""
        return self._chains[0].transforms

    def transforms_of(self, kind: type[_Kind]) -> list[_Kind]:
        """Return the transforms that are instances of this class."""
        return [transform for transform in self.transforms() if isinstance(transform, kind)]

    def rule_transforms(self) -> list[RuleTransform]:
        """Return the transforms that hold a rule engine."""
        return [each for each in self.transforms() if isinstance(each, RuleTransform)]

    def jobs_transforms(self) -> "list[Jobs]":
        """Return the `jobs` transforms, which are the only ones that keep durable totals."""
        found = [each for each in self.transforms() if isinstance(each, DurableTotals)]
        return cast("list[Jobs]", found)

    def running_jobs(self) -> list[Record]:
        """Return a record of each job that is being counted."""
        return [job for jobs in self.jobs_transforms()[-1:] for job in jobs.running(now_us())]

    def transform_errors(self) -> list[TransformErrors]:
        """Return the counts of failures of each transform, those of the sinks included."""
        return [errors for chain in self._chains for errors in chain.transform_errors()]

    def alerts(self) -> list[Record]:
        """Return every firing alert, with its present count and value."""
        return self.alert_log.firing(self._own_alerts())

    def logged_alerts(self) -> list[LoggedAlert]:
        """Return the same alerts, each with where it came from and where it has gone."""
        return self.alert_log.entries(self._own_alerts())

    def needs_time(self) -> bool:
        """Return whether any transform acts on the passing of time."""
        return any(map(uses_time, self.transforms()))

    def hold_us(self) -> int:
        """Return how long after a sample's time a window may still hold it."""
        windows = (microseconds(transform.interval) for transform in self.transforms())
        return max(chain.lag_us for chain in self._chains) + max(windows, default=0)

    def restore(self, saved: State, is_late: bool = False) -> None:
        """Give the transforms and the alert log the state that an earlier run saved.

        The restore is late if the disk could not be read at the start. Records have passed since
        then, and only the rule engines can merge an old state with what they have now.
        """
        types = stored_types(saved)
        keys = inherited_keys(self._chains, types)
        taken = {key for inherited in keys.values() for key in inherited}
        self._ownerless = {key: saved[key] for key in types if key not in taken}
        if is_late:
            keys = {each: keys[each] for each in keys if isinstance(each, RuleTransform)}
        for chain in self._chains:
            chain.restore(saved, keys)
        self._stale_keys.update(
            key for key in saved if key.startswith((PIPELINE_PREFIX, SINK_PREFIX))
        )
        self.alert_log.restore(saved)
        self.agent_alerts.restore(self.alert_log.firing())
        self._note_sinks_of_rules()
        self.sinks.show_restored_state()

    def wind_up_removed(self, saved: State) -> None:
        """End the alerts, windows and jobs of whatever has left the file since the last run."""
        self.resolve_orphans()
        for key, state in self._ownerless.items():
            # These are imported here, so that a pipeline without them saves their memory.
            from gpustream.transforms.aggregate import open_windows
            from gpustream.transforms.jobs.transform import final_records

            sink = key.split("/")[1] if key.startswith(SINK_PREFIX) else ""
            if records := open_windows(state) or final_records(saved, key):
                self.sinks.commit(records, only_sink=sink)

    def reconfigure(self, config: PipelineConfig) -> None:
        """Switch to a reloaded pipeline.

        A transform whose options have not changed runs on undisturbed. A changed one takes over
        the state of its predecessor, by way of a snapshot, just as it would after a restart.
        """
        self.alert_log.on_call_guide = config.on_call_guide
        self.alert_log.note_own_alerts(self._own_alerts())
        chains, old_chains = _build_chains(config), {chain.key: chain for chain in self._chains}
        unchanged: list[Transform] = []
        for chain in chains:
            if chain.key in old_chains:
                unchanged += chain.reuse_unchanged(old_chains[chain.key])
        old = {chain.key_of(each): each for chain in self._chains for each in chain.transforms}
        keys = inherited_keys(chains, {key: transform.stored_as for key, transform in old.items()})
        have_successors = set()
        for transform, inherited in keys.items():
            for predecessor in (old[key] for key in inherited):
                have_successors.add(predecessor)
                if isinstance(transform, RuleTransform) and isinstance(predecessor, RuleTransform):
                    transform.inherit(predecessor)
        self.commit([], Retire(unchanged, have_successors))
        state = {key: value for chain in self._chains for key, value in chain.state().items()}
        self._stale_keys.update(state)
        state = msgspec.json.decode(msgspec.json.encode(state))
        for chain in chains:
            chain.restore(state, {each: keys[each] for each in keys if each not in unchanged})
        self.config, self._chains = config, chains
        self._note_sinks_of_rules()
        self.sinks.configure(config, chains[1:])
        self.resolve_orphans()

    def resolve_orphans(self) -> None:
        """Resolve this agent's alerts whose rule, source or sink is no longer in the pipeline."""
        settings: dict[str, RuleSettings | None] = {}
        for health in self.transforms_of(Health):
            settings |= health.options.agent_rules()
        sources = {str(source.options.name) for source in self.config.sources}
        sinks = {sink.name for sink in self.config.sinks}
        self.agent_alerts.configure(settings, self.config.tags, sources, sinks)
        for alert in self.alert_log.take_orphans(self._own_alerts()):
            how = "the pipeline no longer checks for this"
            self.sinks.send_resolution(resolution(alert, now_us(), "removed", how))

    def take_state(self) -> State:
        """Return the whole state of the transforms and the alerts, for the caller to save."""
        self._only_samples_since_save = True
        state = self.alert_log.state(self._own_alerts())
        # None deletes a key. State that no transform owns would mislead a later one of its name.
        state |= dict.fromkeys(self._stale_keys)
        for chain in self._chains:
            state |= chain.state()
        return state

    def running_totals(self) -> State:
        """Return the part of the state that must be saved every second."""
        return {key: data for chain in self._chains for key, data in chain.running_totals().items()}

    def has_running_totals(self) -> bool:
        """Return whether some state, such as a running job's, must be saved every second."""
        return any(
            isinstance(transform, DurableTotals) and transform.must_save_each_second()
            for transform in self.transforms()
        )

    def state_can_wait(self) -> bool:
        """Return whether saving the transforms' state can be put off without risking a record.

        That is so while only samples have changed it, and no transform holds records back.
        """
        return self._only_samples_since_save and all(
            is_built_in(transform) and not transform.lag_us for transform in self.transforms()
        )

    def note_unrecorded_change(self) -> None:
        """Make the next save write the whole state, after a change that emitted no record."""
        self._only_samples_since_save = False

    def _note_sinks_of_rules(self) -> None:
        names = ["", *(sink.name for sink in self.config.sinks)]
        for name, chain in zip(names, self._chains, strict=True):
            self.alert_log.note_sink_of_rules(chain.alerts(), name)

    def _own_alerts(self) -> list[Record]:
        """Return the firing alerts that this agent has raised, and not merely relayed."""
        raised = (alert for chain in self._chains for alert in chain.alerts())
        return [*self.agent_alerts.alerts(), *raised]


def _build_chains(config: PipelineConfig) -> list[TransformChain]:
    main = TransformChain(config.transforms, PIPELINE_PREFIX)
    of_sinks = (
        TransformChain(sink.transforms, f"{SINK_PREFIX}{sink.name}/", main) for sink in config.sinks
    )
    return [main, *of_sinks]
