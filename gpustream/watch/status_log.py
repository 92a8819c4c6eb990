"""Tells the operator, once, of each GPU that is down and each field that gives nothing."""

import logging
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from gpustream.drivers.protocol import Tags, driver_class
from gpustream.drivers.wire import Reading
from gpustream.fields.catalog import CATALOG
from gpustream.wording import listed

logger = logging.getLogger(__name__)

_MOST_NAMED = 30
# A fault could go unseen while one of these fails.
_HEALTH_FIELDS = frozenset(
    {"ecc_uncorrectable_errors", "row_remap_pending", "row_remap_failed", "recovery_action"}
    | {"fabric_state", "interconnect_links_up", "sram_threshold_exceeded", "memory_unrepairable"}
)
# The other health fields can become unsupported for a good reason, as when MIG is turned on.
_ALWAYS_REPORTED = ("ecc_uncorrectable_errors", "recovery_action", "fabric_state")
_PHRASES = {
    "unsupported": (logging.INFO, "not supported on"),
    "stopped": (logging.WARNING, "no longer reported by"),
    "denied": (logging.WARNING, "permission denied on"),
    "failed": (logging.WARNING, "could not be read from"),
    "needs_reset": (logging.WARNING, "refused until a reset of"),
}


class StatusLog:
    def __init__(self, driver: str) -> None:
        self._driver = driver
        self.spellings = {"events": "events (Xids, resets)"}
        """Of the fields that were asked for by another program's name."""
        self._said: set[tuple[str, str, str]] = set()
        self.statuses: dict[str, dict[str, str]] = defaultdict(dict)
        """By GPU and field: ok, unsupported, denied or failed."""
        self.problems: dict[str, str] = {}
        """Why each GPU that is down is."""
        self.heard: set[str] = set()
        """The GPUs that have been polled."""
        self.failing: dict[tuple[str, str], float] = {}
        """By GPU and field: since when a field that tells of faults has been unreadable."""

    def note(self, readings: list[Reading], gpus: Sequence[Tags]) -> None:
        news: dict[tuple[int, str, str], list[str]] = defaultdict(list)
        for reading in readings:
            gpu, index = gpus[reading.gpu]["id"], gpus[reading.gpu]["index"]
            if gpus[reading.gpu]["entity"] == "nvswitch":
                index = f"switch {index}"
            if reading.statuses:
                for status, fields in self._unsaid(gpu, reading.statuses).items():
                    level, phrase = _PHRASES[status]
                    fields = self._shortened(fields) if status == "unsupported" else fields
                    news[level, f"{phrase} ", f": {', '.join(fields)}"].append(index)
            if not reading.requests:
                continue
            self.heard.add(gpu)
            if reading.problem:
                if gpu not in self.problems:
                    news[logging.WARNING, "", f" down: {reading.problem}"].append(index)
                self.problems[gpu] = reading.problem
            elif self.problems.pop(gpu, None):
                news[logging.INFO, "", " up again"].append(index)
        for (level, before, after), indexes in news.items():
            logger.log(level, "%s: %s%s%s", self._driver, before, _name(indexes), after)

    def note_recovery(self, former: Tags) -> bool:
        """Whether this is news: that a GPU which was down under these tags is up under others."""
        if is_news := bool(self.problems.pop(former["id"], None)):
            logger.info("%s: GPU %s up again, and goes by its UUID", self._driver, former["index"])
        return is_news

    def _shortened(self, fields: list[str]) -> list[str]:
        """With `all`, those that only the other vendor has would bury the rest."""
        if len(fields) <= _MOST_NAMED:
            return fields
        known = driver_class(self._driver).fields or CATALOG
        own = [name for name in fields if name in known or name not in CATALOG]
        others = len(fields) - len(own)
        return own + [f"{others} fields that this driver never has"] * bool(others)

    def _unsaid(self, gpu: str, changes: Mapping[str, str]) -> dict[str, list[str]]:
        unsaid = defaultdict(list)
        for field, status in changes.items():
            stopped = status == "unsupported" and self.statuses[gpu].get(field) == "ok"
            self._note_failure(gpu, field, status)
            if status != "ok" and (gpu, field, status) not in self._said:
                self._said.add((gpu, field, status))
                unsaid["stopped" if stopped else status].append(self.spellings.get(field, field))
        self.statuses[gpu].update(changes)
        return unsaid

    def _note_failure(self, gpu: str, field: str, status: str) -> None:
        """A board that lacks a field is not blind. One that has stopped giving it is."""
        has_worked = self.statuses[gpu].get(field) == "ok" or (gpu, field) in self.failing
        is_ecc = field == "ecc_uncorrectable_errors"
        if status == "unsupported":
            is_failing = field in _ALWAYS_REPORTED and has_worked
        else:
            is_failing = field in _HEALTH_FIELDS and (has_worked or (is_ecc and status == "failed"))
        if status == "needs_reset" or (is_failing and status != "ok"):
            self.failing.setdefault((gpu, field), time.monotonic())
        else:
            self.failing.pop((gpu, field), None)

    def note_release(self) -> None:
        """The GPUs may come back set up differently, such as with ECC turned off."""
        self.failing.clear()
        for statuses in self.statuses.values():
            for field in _ALWAYS_REPORTED:
                statuses.pop(field, None)


def _name(indexes: Sequence[str]) -> str:
    gpus = [index for index in indexes if index.isdigit()]
    names = [f"GPU{'s' if len(gpus) > 1 else ''} {listed(gpus)}"] if gpus else []
    return ", ".join(names + [index for index in indexes if not index.isdigit()])
