"""Runs a task's records through its transforms, and keeps its list of firing alerts."""

from collections import defaultdict
from collections.abc import Callable, Collection

from gpustream.alerts.engine import RuleEngine
from gpustream.alerts.log import AlertLog, LoggedAlert
from gpustream.alerts.record import SUPERSEDED, resolution
from gpustream.alerts.silences import Silence
from gpustream.node import now_us
from gpustream.records import Kind, Record, Value, is_firing, is_from
from gpustream.runtime.chain import TransformChain
from gpustream.runtime.fleet.context import Context
from gpustream.runtime.sink_route import SinkRoute
from gpustream.runtime.steps import Step
from gpustream.transforms.capabilities import RuleTransform


class TaskPipeline:
    """This is one task's own instance of the pipeline, from the first transform to the queues."""

    def __init__(
        self,
        context: Context,
        sinks: Collection[str],
        on_alert: Callable[[Record], None],
        is_lead: Callable[[], bool],
    ) -> None:
        """`on_alert` is called with each firing and resolution, before any sink has it."""
        self._context, self._on_alert, self._is_lead = context, on_alert, is_lead
        self.log = AlertLog(context.origin)
        self.log.on_call_guide = context.pipeline.config.on_call_guide
        self.log.add_listener(self._note_alert)
        self.chain = context.pipeline.shared_chain.fresh_copy()
        self.routes = {
            sink.name: SinkRoute(sink.sink, sink.route.chain.fresh_copy(self.chain), self.log)
            for sink in context.pipeline.sinks.running
            if sink.name in sinks
        }
        self._ids_by_host: dict[str, set[Value]] = defaultdict(set)

    def chains(self) -> list[TransformChain]:
        """Return the shared chain, and then that of each sink."""
        return [self.chain, *(route.chain for route in self.routes.values())]

    def engines(self, chains: list[TransformChain] | None = None) -> list[RuleEngine]:
        """Return the rule engines in these chains, or else in all."""
        transforms = (each for chain in chains or self.chains() for each in chain.transforms)
        return [each.rule_engine for each in transforms if isinstance(each, RuleTransform)]

    def raised(self) -> list[Record]:
        """Return the alerts that the transforms hold, with their present counts and values."""
        return [alert for chain in self.chains() for alert in chain.alerts()]

    def firing_on(self, host: str) -> list[LoggedAlert]:
        """Return the log's entries of the alerts that are firing on one host."""
        entries = map(self.log.entry_of, self._ids_by_host.get(host, ()))
        return sorted(filter(None, entries), key=lambda entry: entry.alert.time_us)

    def is_own(self, alert: Record) -> bool:
        """Return whether this pipeline has raised the alert, and not merely relayed it."""
        return is_from(alert, self._context.origin)

    def commit(
        self, records: list[Record], step: Step | None = None, muted: tuple[Kind, ...] = ()
    ) -> bool:
        """Run records and then `step` through the transforms, and queue what comes out.

        Output of the `muted` kinds is discarded. Return whether any sink got anything.
        """
        output = self.chain.process(records, step)
        if "alert" not in muted:
            output = self.log.note(output, self.chain.withheld)
        selected = {name: route.select(output, step, muted) for name, route in self.routes.items()}
        self._deliver(selected, [] if muted else output)
        if self.log.unsilenced:
            self._page_unsilenced()
        return any(selected.values())

    def send(self, entry: LoggedAlert, sinks: Collection[str] | None = None) -> None:
        """Send a firing or a resolution that no transform has just made, as its rule would have.

        If `sinks` are given, no other gets it.
        """
        records, sink = [entry.alert], entry.sink_of_rule
        passed, withheld = ([], records) if entry.is_withheld else (records, [])
        output = self.log.note(passed, withheld, sink)
        selected = {
            name: route.select(output)
            for name, route in self.routes.items()
            if sink in ("", name) and (sinks is None or name in sinks)
        }
        self._deliver(selected, [] if sink else output)

    def resolve(self, ending: Record) -> None:
        """Send a resolution that no transform has made, to the sinks that got its firing."""
        if entry := self.log.entry(ending):
            resolved = LoggedAlert(ending, entry.sink_of_rule, entry.is_withheld)
            self.send(resolved, [each for each in entry.sinks if self._may_end(each, entry.alert)])

    def send_to(self, sink: str, ending: Record) -> None:
        """Send one sink the resolution of an alert that it was sent, but is not listed here."""
        route = self.routes[sink]
        if "alert" in route.kinds and self._may_end(sink, ending):
            self._deliver({sink: route.sink.choose([ending])}, [])

    def send_to_other_pipelines(self, ending: Record) -> None:
        """Pass on an agent's resolution, to the sinks that are never told a copy's conclusions."""
        routes = (each for each in self.routes.values() if each.sink.feeds_other_pipelines)
        self._deliver({route.name: route.select([ending]) for route in routes}, [])

    def announce(self, sink: str) -> None:
        """Send a sink the firing alerts that it has not had, as when it is new."""
        if new := self.routes[sink].select_unsent(self.log.entries()):
            self._deliver({sink: new}, [])

    def set_silences(self, host: str, silences: list[Silence]) -> None:
        """Make these a host's silences, and page for the alerts that have outlasted theirs."""
        self.log.set_silences(host, silences)
        self._page_unsilenced()

    def show(self, hosts: Collection[str]) -> None:
        """Give the views these hosts' firing alerts, which their sinks have been sent already."""
        entries = [entry for host in hosts for entry in self.firing_on(host)]
        selected = {}
        for sink in self._context.pipeline.sinks.running:
            if sink.current and (route := self.routes.get(sink.name)):
                selected[sink.name] = route.select(
                    [e.alert for e in entries if sink.name in e.sinks]
                )
        shared = [each.alert for each in entries if not each.sink_of_rule and not each.is_withheld]
        self._context.pipeline.sinks.show_alerts(selected, shared if self._is_lead() else [])

    def list_alert(self, entry: LoggedAlert) -> None:
        """List an alert as firing, without telling any sink."""
        self.log.inherit(entry)
        self._ids_by_host[entry.alert.tags["host"]].add(entry.alert.values["alert_id"])

    def adopt(self, entry: LoggedAlert, replaces: bool = False) -> bool:
        """Make a rule take over an alert of this pipeline's, and return whether any could."""
        route = self.routes.get(entry.sink_of_rule)
        if entry.sink_of_rule and not route:
            return False
        engines = self.engines([route.chain if route else self.chain])
        return any(engine.adopt(entry.alert, replaces) for engine in engines)

    def resolve_orphans(self) -> None:
        """Resolve this pipeline's alerts that no transform holds, as its rule has been removed."""
        held = {alert.values["alert_id"] for alert in self.raised()}
        for alert in self.log.firing():
            if self.is_own(alert) and alert.values["alert_id"] not in held:
                how = "the pipeline no longer checks for this"
                self.resolve(resolution(alert, now_us(), "removed", how))

    def forget(self, host: str) -> set[Value]:
        """Drop a host's state and alerts without resolving them, and return those alerts' ids."""
        for chain in self.chains():
            chain.forget([host])
        self.log.forget(alert_ids := self._ids_by_host.pop(host, set()))
        self.log.silences.replace(host, ())
        return alert_ids

    def remove_sink(self, sink: str) -> SinkRoute:
        """Stop serving a sink, and forget the alerts of its own rules. Return its route."""
        for entry in self.log.entries():
            entry.sinks.discard(sink)
            if entry.sink_of_rule == sink:
                self.log.forget([entry.alert.values["alert_id"]])
        return self.routes.pop(sink)

    def take_sink(
        self, sink: str, other: "TaskPipeline", ending_of: Callable[[Record], Record | None]
    ) -> None:
        """Serve a sink that another task has brought to the same offset.

        The two nearly always list the same alerts. Where they differ, the sink is told what this
        one knows. `ending_of` returns the resolution of an alert that has ended here, if known.
        """
        old = other.routes[sink]
        self.routes[sink] = SinkRoute(old.sink, old.chain, self.log)
        for entry in other.log.entries():
            if entry.sink_of_rule == sink:
                self.list_alert(entry)
            elif sink in entry.sinks and (known := self.log.entry(entry.alert)):
                known.sinks.add(sink)
            elif sink in entry.sinks:
                ending = ending_of(entry.alert)
                self.send_to(
                    sink, ending or resolution(entry.alert, now_us(), "superseded", SUPERSEDED)
                )
        self.announce(sink)

    def _page_unsilenced(self) -> None:
        if entries := self.log.take_unsilenced():
            pagers = (route for route in self.routes.values() if route.sink.pages)
            self._deliver({route.name: route.select_unsent(entries) for route in pagers}, [])

    def _may_end(self, sink: str, alert: Record) -> bool:
        """Return whether a sink may be told that an alert is over, if its agent has not said so."""
        route = self.routes.get(sink)
        return bool(route and (self.is_own(alert) or not route.sink.feeds_other_pipelines))

    def _deliver(self, selected: dict[str, list[Record]], output: list[Record]) -> None:
        self.log.changes.clear()
        self._context.pipeline.sinks.deliver(selected, output if self._is_lead() else None)

    def _note_alert(self, alert: Record, sink: str) -> None:
        alert_ids = self._ids_by_host[alert.tags["host"]]
        if is_firing(alert):
            alert_ids.add(alert.values["alert_id"])
        else:
            alert_ids.discard(alert.values["alert_id"])
        self._on_alert(alert)
