"""Runs the parts of the `kubernetes` sink side by side, so that one's failure stops no other."""

import contextlib
import logging
from collections.abc import Awaitable, Callable

import anyio

from gpustream.component import Check
from gpustream.errors import GpustreamError
from gpustream.records import Record
from gpustream.sinks.base import View
from gpustream.sinks.current import CurrentState
from gpustream.sinks.kubernetes.annotator import Annotator
from gpustream.sinks.kubernetes.condition import STOPPED, Condition, ConditionWriter, condition_for
from gpustream.sinks.kubernetes.events import EventWriter
from gpustream.sinks.kubernetes.node_api import NodeApi
from gpustream.sinks.kubernetes.options import KubernetesOptions
from gpustream.wording import listed, still_trying

logger = logging.getLogger(__name__)

_FIRST_SAMPLES_SECONDS = 60.0
# An agent is blind until its first samples, and that alone should not change the condition.
_START_SECONDS = 10.0
_LOOK_SECONDS, _RETRY_SECONDS, _LAST_WRITE_SECONDS = 1.0, 10.0, 2.0


class Kubernetes(View):
    """This view keeps its node's condition, Events and annotations up to date."""

    options: KubernetesOptions

    def __init__(self, options: KubernetesOptions) -> None:
        super().__init__(options)
        self._node = NodeApi(options, options.node or "")
        self._annotator, self._events = Annotator(options), EventWriter()
        self._condition = ConditionWriter()
        self._current: CurrentState | None = None
        self._problems: dict[str, str] = {}
        self._is_replaced = False
        self._hosts: set[str] = set()
        self.wants_node_silenced = None if options.silence_when_cordoned else False

    def check(self, check: Check) -> None:
        options = self.options
        self._node.name = options.node or check.host.lower()
        if options.annotations:
            self._annotator.with_processes = "process_memory_bytes" in (check.fields or ())
            taken = "another sink writes these annotations"
            check.claim(("annotations", options.node, self._annotator.prefix), taken, "prefix")
        if options.conditions:
            check.claim(("condition", options.node), "another sink writes it", "conditions")
            if options.records and "alert" not in options.records:
                check.error("the condition needs the alerts", "records")
        self._hosts = {check.host.lower(), self._node.name}
        is_on_a_node = not (check.is_partitioned or check.is_server or check.is_recorded)
        for key in ("conditions", "silence_when_cordoned"):
            if getattr(options, key) and not is_on_a_node:
                check.error(
                    "this speaks for one node, so it belongs in that node's live agent", key
                )

    async def probe(self, host: str) -> str:
        options, node, rights = self.options, self._node, []
        node.name = node.name or host.lower()
        if options.annotations:
            await node.patch("", {}, is_dry_run=True)
            rights.append("annotate")
        if options.conditions:
            await node.patch("/status", {}, is_dry_run=True)
            await self._events.probe(node)
            rights.append("write the condition and Events of")
        if options.silence_when_cordoned:
            await self.check_for_cordon()
            rights.append("read")
        return f"it may {listed(rights)} the node {node.name}"

    def inherit(self, old: View) -> None:
        self.problem = old.problem
        if isinstance(old, Kubernetes):
            self._annotator.inherit(old._annotator)
            self._events, old._is_replaced = old._events, self.options.conditions

    def observe(self, records: list[Record]) -> None:
        if self.options.annotations:
            self._annotator.observe(records)
        if self.options.conditions and self._current:
            for alert in self._own_alerts(records):
                self._events.add(alert, self._current.jobs())

    async def serve(self, current: CurrentState) -> None:
        options, self._current = self.options, current
        try:
            async with anyio.create_task_group() as tasks:
                if options.annotations:
                    tasks.start_soon(self._keep_annotations, current)
                if options.conditions:
                    for alert in self._own_alerts(current.alerts()):
                        self._events.add(alert, current.jobs())
                    tasks.start_soon(self._keep_condition, current)
                    tasks.start_soon(self._repeat, "events", self._send_events, _LOOK_SECONDS)
                if options.silence_when_cordoned:
                    tasks.start_soon(
                        self._repeat, "cordon", self.check_for_cordon, options.interval
                    )
        finally:
            if options.conditions and not self._is_replaced:
                await self._write_last_condition(current)

    async def _repeat(self, part: str, step: Callable[[], Awaitable[None]], seconds: float) -> None:
        """Run one part's step again and again, and keep `problem` up to date."""
        while True:
            try:
                await step()
                self._problems.pop(part, None)
            except GpustreamError as error:
                self._problems[part] = str(error)
            problem = next(iter(self._problems.values()), None)
            if problem and problem != self.problem:
                logger.warning("%s: %s", self.options.name, still_trying(problem))
            elif self.problem and not problem:
                logger.info("%s: working again", self.options.name)
            self.problem = problem
            least = _RETRY_SECONDS if part in self._problems else 0.0
            await anyio.sleep(min(max(seconds, least), self.options.interval))

    async def _keep_annotations(self, current: CurrentState) -> None:
        async def step() -> None:
            await anyio.sleep(self._annotator.seconds_until_due())
            samples = current.samples()
            if len(hosts := {sample.tags["host"] for sample in samples}) > 1:
                raise GpustreamError("it is given samples of several hosts, and annotates one node")
            # A source that reads another machine's GPUs names that machine.
            name = self.options.node or (hosts.pop().lower() if hosts else self._node.name)
            await self._annotator.update(NodeApi(self.options, name), samples)

        # The first patch waits for samples, or it would remove the annotations of healthy GPUs.
        await _wait_until(lambda: bool(current.samples()), _FIRST_SAMPLES_SECONDS)
        await anyio.sleep(min(self.options.interval, 2.0))
        await self._repeat("annotations", step, self.options.interval)

    async def _keep_condition(self, current: CurrentState) -> None:
        async def step() -> None:
            await self._condition.update(self._node, self._wanted_condition(current))

        await _wait_until(
            lambda: self._wanted_condition(current).status != "Unknown", _START_SECONDS
        )
        await self._repeat("condition", step, _LOOK_SECONDS)

    def _own_alerts(self, records: list[Record]) -> list[Record]:
        """Return the alerts about this node. An agent can also read other hosts' logs."""
        return [r for r in records if r.kind == "alert" and r.tags["host"].lower() in self._hosts]

    def _wanted_condition(self, current: CurrentState) -> Condition:
        return condition_for(
            self._own_alerts(current.alerts()),
            current.blind_spots(),
            self.options.condition_severity,
        )

    async def _write_last_condition(self, current: CurrentState) -> None:
        """Say that nothing watches the GPUs any more. A fault stays, since it is not over."""
        wanted = self._wanted_condition(current)
        with (
            anyio.move_on_after(_LAST_WRITE_SECONDS, shield=True),
            contextlib.suppress(GpustreamError),
        ):
            await self._condition.update(self._node, wanted if wanted.status == "True" else STOPPED)
            await self._send_events()

    async def _send_events(self) -> None:
        await self._events.send(self._node)

    async def check_for_cordon(self) -> None:
        options = self.options
        part = "/status" if options.conditions else "" if options.annotations else None
        self.wants_node_silenced = bool(
            (await self._node.read(part)).get("spec", {}).get("unschedulable")
        )


async def _wait_until(is_ready: Callable[[], bool], seconds: float) -> None:
    with anyio.move_on_after(seconds):
        while not is_ready():  # noqa: ASYNC110 - No single event says that it is.
            await anyio.sleep(0.1)
