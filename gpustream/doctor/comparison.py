"""Runs a vendor's tool while gpustream polls, and compares the two field by field.

gpustream polls before, during and after each run of the tool. If any of a query's values does not
fit gpustream's readings (see `tolerance`), the query is run again. A field disagrees only if none
of the tool's values fits. So a changing load causes no disagreement, while a wrong unit or a wrong
sensor causes one every time.
"""

from collections import defaultdict

import anyio

from gpustream.doctor.report import Comparison, ToolReport
from gpustream.doctor.survey import Key, Survey
from gpustream.doctor.tolerance import fits
from gpustream.doctor.tool import Bits, Query, Tool, ToolFailed, ToolGpu, ToolHung
from gpustream.drivers.device_cache import SLOW_SECONDS
from gpustream.drivers.protocol import Tags
from gpustream.fields.catalog import CATALOG
from gpustream.records import Value

_MOST_ATTEMPTS = 5
# With fewer answers from the tool than this, a changing value can differ by chance.
_LEAST_ATTEMPTS = 3
# For a partitioned GPU, amd-smi gives these fields per partition, and gpustream for the whole GPU.
_OF_A_PARTITION = ("compute_units", "memory_total_bytes", "memory_used_bytes", "memory_free_bytes")

_Place = tuple[str, Key]
"""This identifies one compared value, by its GPU's id and its key on that GPU."""


class Comparer:
    """This compares the readings of a running survey with the values of one vendor's tool."""

    def __init__(self, survey: Survey, tool: Tool) -> None:
        self._survey, self._tool = survey, tool
        self._values: dict[_Place, list[Value | Bits]] = defaultdict(list)
        """These are all the values that the tool has given for each place."""
        self._problems: list[str] = []
        self._unmatched: list[Comparison] = []

    async def compare(self) -> ToolReport:
        """Run the tool's queries, if it is installed and any GPU is up, and return the
        comparisons."""
        tool = self._tool
        if tool.path and self._survey.gpus_up():
            await self._ask_everything()
        comparisons = self._unmatched + [
            self._comparison(gpu, key)
            for gpu in self._survey.gpus_up()
            for gpu_id, key in self._values
            if gpu_id == gpu["id"]
        ]
        read = {name for of_gpu in self._survey.readings.values() for _, name in of_gpu}
        rest = read - {comparison.field for comparison in comparisons} - {"up"}
        return ToolReport(tool.name, bool(tool.path), self._problems, comparisons, sorted(rest))

    async def _ask_everything(self) -> None:
        """Run every query, and then leave out the differences that may be due to chance."""
        for number, query in enumerate(self._tool.queries()):
            try:
                await self._ask_until_it_fits(query, lists_gpus=not number)
            except ToolFailed as failure:
                self._problems.append(str(failure))
                if isinstance(failure, ToolHung):
                    break
        # Some health fields are read only every few seconds, and repeated in between.
        with anyio.move_on_after(SLOW_SECONDS + 1):
            while any(map(self._may_catch_up, self._disagreeing())):
                await self._survey.wait_for_polls(1)
        if doubtful := list(filter(self._is_doubtful, self._disagreeing())):
            names = ", ".join(sorted({name for _, (_, name) in doubtful}))
            self._problems.append(f"{names} differed, but the tool could not be asked again")
            for place in doubtful:
                del self._values[place]

    async def _ask_until_it_fits(self, query: Query, lists_gpus: bool) -> None:
        """Repeat a query until its values fit, or until the attempts or the tool's time run out."""
        for attempt in range(_MOST_ATTEMPTS):
            seconds_before = self._tool.seconds_left
            gpus = await query()
            places = self._store_values(gpus)
            if lists_gpus and not attempt:
                self._compare_lists(gpus)
            if places.isdisjoint(self._disagreeing()):
                return
            # The first of these polls may have begun before the tool ended.
            await self._survey.wait_for_polls(2)
            took = seconds_before - self._tool.seconds_left
            if places.isdisjoint(self._disagreeing()) or self._tool.seconds_left < 2 * took:
                return

    def _match(self, tool_gpu: ToolGpu) -> Tags | None:
        """Return gpustream's GPU that has the same UUID or PCI address as the tool's GPU.

        Indexes are not compared, since the tool numbers the GPUs in its own way.
        """
        gpus = self._survey.engine.gpus
        same = [gpu for gpu in gpus if gpu["id"] == tool_gpu.uuid]
        same = same or [gpu for gpu in gpus if tool_gpu.pci and gpu.get("pci") == tool_gpu.pci]
        return same[0] if same else None

    def _store_values(self, gpus: list[ToolGpu]) -> set[_Place]:
        """Store the tool's values that can be compared, and return their places."""
        places = set()
        for tool_gpu in gpus:
            if not (gpu := self._match(tool_gpu)):
                continue
            statuses = self._survey.engine.status_log.statuses[gpu["id"]]
            is_partitioned = self._survey.latest(gpu, "partitions") not in (None, 1)
            for key, value in tool_gpu.values.items():
                place = gpu["id"], key
                if is_partitioned and key[1] in _OF_A_PARTITION:
                    continue
                # A field with no status is still waiting for a reading, as while a GPU sleeps.
                is_excused = key in tool_gpu.uncertain or key[1] not in statuses
                if self._readings(place) or not is_excused:
                    self._values[place].append(value)
                    places.add(place)
        return places

    def _compare_lists(self, gpus: list[ToolGpu]) -> None:
        """Record each GPU that only one side lists, as a disagreement about the field `up`."""
        matches = [self._match(tool_gpu) for tool_gpu in gpus]
        for tool_gpu, match in zip(gpus, matches, strict=True):
            if not match and (name := tool_gpu.pci or tool_gpu.uuid):
                self._unmatched.append(Comparison(name, None, "up", False, [], [1]))
        for gpu in self._survey.gpus_up():
            if gpu not in matches:
                self._unmatched.append(Comparison(gpu["index"], None, "up", False, [1], []))

    def _readings(self, place: _Place) -> list[Value]:
        """Return every value that gpustream has read for this place."""
        return self._survey.readings[place[0]].get(place[1], [])

    def _agrees(self, place: _Place) -> bool:
        """Return whether any of the tool's values for this place fits gpustream's readings."""
        readings = self._readings(place)
        return any(fits(place[1][1], value, readings) for value in self._values[place])

    def _disagreeing(self) -> list[_Place]:
        """Return the places that do not agree so far, on the GPUs that are up."""
        up = {gpu["id"] for gpu in self._survey.gpus_up()}
        return [place for place in self._values if place[0] in up and not self._agrees(place)]

    def _is_doubtful(self, place: _Place) -> bool:
        """Return whether a difference may be chance, as the value changes and had too few
        answers."""
        field = place[1][1]
        moves = CATALOG[field].nature in ("gauge", "mask") or field == "performance_state"
        return moves and bool(self._readings(place)) and len(self._values[place]) < _LEAST_ATTEMPTS

    def _may_catch_up(self, place: _Place) -> bool:
        """Return whether this is a counter or a health field, whose next reading may yet agree."""
        field = CATALOG[place[1][1]]
        return bool(self._readings(place)) and (field.set == "errors" or field.nature == "counter")

    def _comparison(self, gpu: Tags, key: Key) -> Comparison:
        """Return the report's entry for one value of one GPU."""
        place = gpu["id"], key
        ordered = sorted(set(self._readings(place)))
        tool_values = (
            value.value if isinstance(value, Bits) else value for value in self._values[place]
        )
        extremes = ordered if len(ordered) < 2 else [ordered[0], ordered[-1]]
        return Comparison(
            gpu["index"], *key, self._agrees(place), extremes, [*dict.fromkeys(tool_values)]
        )
