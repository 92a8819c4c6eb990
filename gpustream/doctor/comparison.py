"""Runs a vendor's tool while gpustream polls, and compares the two field by field.

gpustream polls before, during and after each run. A query whose values do not all fit is run
again, and a field disagrees only if none of the tool's values fits. So a GPU whose load changes
gives no disagreement, while a wrong unit or a wrong sensor gives one every time.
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
# With fewer answers than this, a value that moves can differ by chance.
_LEAST_ATTEMPTS = 3
# For a partitioned GPU, amd-smi gives these of a partition, and gpustream of the whole GPU.
_OF_A_PARTITION = ("compute_units", "memory_total_bytes", "memory_used_bytes", "memory_free_bytes")

_Place = tuple[str, Key]
"""A GPU's id, and which of its values."""


class Comparer:
    def __init__(self, survey: Survey, tool: Tool) -> None:
        self._survey, self._tool = survey, tool
        self._values: dict[_Place, list[Value | Bits]] = defaultdict(list)
        """What the tool has said."""
        self._problems: list[str] = []
        self._unmatched: list[Comparison] = []

    async def compare(self) -> ToolReport:
        tool = self._tool
        if tool.path and self._survey.gpus_up():
            await self._ask_everything()
        comparisons = self._unmatched + [
            self._comparison(gpu, key)
            for gpu in self._survey.gpus_up()
            for gpu_id, key in self._values
            if gpu_id == gpu["id"]
        ]
        read = {name for own in self._survey.readings.values() for _, name in own}
        rest = read - {one.field for one in comparisons} - {"up"}
        return ToolReport(tool.name, bool(tool.path), self._problems, comparisons, sorted(rest))

    async def _ask_everything(self) -> None:
        for number, query in enumerate(self._tool.queries()):
            try:
                await self._ask_until_it_fits(query, lists_gpus=not number)
            except ToolFailed as failure:
                self._problems.append(str(failure))
                if isinstance(failure, ToolHung):
                    break
        # Some health fields are read only every few seconds, and repeated in between.
        with anyio.move_on_after(SLOW_SECONDS + 1):
            while any(map(self._may_catch_up, self._misfits())):
                await self._survey.wait_for_polls(1)
        if doubtful := list(filter(self._is_doubtful, self._misfits())):
            names = ", ".join(sorted({name for _, (_, name) in doubtful}))
            self._problems.append(f"{names} differed, but the tool could not be asked again")
            for place in doubtful:
                del self._values[place]

    async def _ask_until_it_fits(self, query: Query, lists_gpus: bool) -> None:
        for attempt in range(_MOST_ATTEMPTS):
            had = self._tool.seconds_left
            gpus = await query()
            places = self._note(gpus)
            if lists_gpus and not attempt:
                self._compare_lists(gpus)
            if places.isdisjoint(self._misfits()):
                return
            # The first of these polls may have begun before the tool ended.
            await self._survey.wait_for_polls(2)
            took = had - self._tool.seconds_left
            if places.isdisjoint(self._misfits()) or self._tool.seconds_left < 2 * took:
                return

    def _match(self, theirs: ToolGpu) -> Tags | None:
        """Never by index, since the tool numbers the GPUs in its own way."""
        gpus = self._survey.engine.gpus
        same = [gpu for gpu in gpus if gpu["id"] == theirs.uuid]
        same = same or [gpu for gpu in gpus if theirs.pci and gpu.get("pci") == theirs.pci]
        return same[0] if same else None

    def _note(self, gpus: list[ToolGpu]) -> set[_Place]:
        places = set()
        for theirs in gpus:
            if not (gpu := self._match(theirs)):
                continue
            statuses = self._survey.engine.notices.statuses[gpu["id"]]
            is_partitioned = self._survey.latest(gpu, "partitions") not in (None, 1)
            for key, value in theirs.values.items():
                place = gpu["id"], key
                if is_partitioned and key[1] in _OF_A_PARTITION:
                    continue
                # A field with no status is still waiting for a reading, as while a GPU sleeps.
                is_excused = key in theirs.uncertain or key[1] not in statuses
                if self._readings(place) or not is_excused:
                    self._values[place].append(value)
                    places.add(place)
        return places

    def _compare_lists(self, gpus: list[ToolGpu]) -> None:
        """A GPU that only one side lists is a disagreement about the field `up`."""
        matches = [self._match(theirs) for theirs in gpus]
        for theirs, match in zip(gpus, matches, strict=True):
            if not match and (name := theirs.pci or theirs.uuid):
                self._unmatched.append(Comparison(name, None, "up", False, [], [1]))
        for gpu in self._survey.gpus_up():
            if gpu not in matches:
                self._unmatched.append(Comparison(gpu["index"], None, "up", False, [1], []))

    def _readings(self, place: _Place) -> list[Value]:
        return self._survey.readings[place[0]].get(place[1], [])

    def _agrees(self, place: _Place) -> bool:
        readings = self._readings(place)
        return any(fits(place[1][1], value, readings) for value in self._values[place])

    def _misfits(self) -> list[_Place]:
        up = {gpu["id"] for gpu in self._survey.gpus_up()}
        return [place for place in self._values if place[0] in up and not self._agrees(place)]

    def _is_doubtful(self, place: _Place) -> bool:
        field = place[1][1]
        moves = CATALOG[field].nature in ("gauge", "mask") or field == "performance_state"
        return moves and bool(self._readings(place)) and len(self._values[place]) < _LEAST_ATTEMPTS

    def _may_catch_up(self, place: _Place) -> bool:
        field = CATALOG[place[1][1]]
        return bool(self._readings(place)) and (field.set == "errors" or field.nature == "counter")

    def _comparison(self, gpu: Tags, key: Key) -> Comparison:
        place = gpu["id"], key
        ordered = sorted(set(self._readings(place)))
        theirs = (one.value if isinstance(one, Bits) else one for one in self._values[place])
        own = ordered if len(ordered) < 2 else [ordered[0], ordered[-1]]
        return Comparison(gpu["index"], *key, self._agrees(place), own, [*dict.fromkeys(theirs)])
