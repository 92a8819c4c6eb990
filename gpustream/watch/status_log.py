"""Tracks which GPUs are down and which fields cannot be read, and logs each such change once."""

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
# A fault could go unseen while one of these fields cannot be read.
_HEALTH_FIELDS = frozenset(
    {"ecc_uncorrectable_errors", "row_remap_pending", "row_remap_failed", "recovery_action"}
    | {"fabric_state", "interconnect_links_up", "sram_threshold_exceeded", "memory_unrepairable"}
)
# A GPU that has reported one of these fields must go on reporting it. The other health fields can
# become unsupported for a good reason, as when MIG is turned on.
_ALWAYS_REPORTED = ("ecc_uncorrectable_errors", "recovery_action", "fabric_state")
_PHRASES = {
    "unsupported": (logging.INFO, "not supported on"),
    "stopped": (logging.WARNING, "no longer reported by"),
    "denied": (logging.WARNING, "permission denied on"),
    "failed": (logging.WARNING, "could not be read from"),
    "needs_reset": (logging.WARNING, "refused until a reset of"),
}


class StatusLog:
    """This holds the present status of one driver's GPUs and of their fields."""

    def __init__(self, driver: str) -> None:
        self._driver = driver
        self.spellings = {"events": "events (Xids, resets)"}
        """This maps a field to the name to log it by, such as a DCGM name that the user wrote."""
        self.unlogged: set[str] = set()
        """The agent reads these fields only for itself, so their statuses are not logged."""
        self._logged: set[tuple[str, str, str]] = set()
        self.statuses: dict[str, dict[str, str]] = defaultdict(dict)
        """This holds each field's status by GPU id, such as ok, unsupported, denied or failed."""
        self.problems: dict[str, str] = {}
        """This maps the id of each GPU that is down to the reason."""
        self.polled: set[str] = set()
        """This holds the ids of the GPUs that have been polled at least once."""
        self.failing: dict[tuple[str, str], float] = {}
        """This holds the monotonic time since which each GPU's health field has been failing."""

    def note(self, readings: list[Reading], gpus: Sequence[Tags]) -> None:
        """Update the statuses from new readings, and log each change in one line for all GPUs."""
        messages: dict[tuple[int, str, str], list[str]] = defaultdict(list)
        for reading in readings:
            gpu, index = gpus[reading.gpu]["id"], gpus[reading.gpu]["index"]
            if gpus[reading.gpu]["entity"] == "nvswitch":
                index = f"switch {index}"
            if reading.statuses:
                for status, fields in self._note_statuses(gpu, reading.statuses).items():
                    if not (fields := [name for name in fields if name not in self.unlogged]):
                        continue
                    level, phrase = _PHRASES[status]
                    fields = self._shortened(fields) if status == "unsupported" else fields
                    messages[level, f"{phrase} ", f": {', '.join(fields)}"].append(index)
            if not reading.requests:
                continue
            self.polled.add(gpu)
            if reading.problem:
                if gpu not in self.problems:
                    messages[logging.WARNING, "", f" down: {reading.problem}"].append(index)
                self.problems[gpu] = reading.problem
            elif self.problems.pop(gpu, None):
                messages[logging.INFO, "", " up again"].append(index)
        for (level, before, after), indexes in messages.items():
            logger.log(level, "%s: %s%s%s", self._driver, before, _name_devices(indexes), after)

    def note_recovery(self, former: Tags) -> bool:
        """Note that a GPU which was down under these former tags is now up under its UUID.

        Return whether it was still counted as down.
        """
        if was_down := bool(self.problems.pop(former["id"], None)):
            logger.info("%s: GPU %s up again, and goes by its UUID", self._driver, former["index"])
        return was_down

    def _shortened(self, fields: list[str]) -> list[str]:
        """Shorten a long list of unsupported fields, by only counting those that the driver lacks.

        In a watch of `all`, the other vendor's fields would otherwise bury the rest.
        """
        if len(fields) <= _MOST_NAMED:
            return fields
        known = driver_class(self._driver).fields or CATALOG
        named = [name for name in fields if name in known or name not in CATALOG]
        if others := len(fields) - len(named):
            named.append(f"{others} fields that this driver never has")
        return named

    def _note_statuses(self, gpu: str, changes: Mapping[str, str]) -> dict[str, list[str]]:
        """Record a GPU's changed field statuses, and return the fields to log, by status."""
        to_log = defaultdict(list)
        for field, status in changes.items():
            stopped = status == "unsupported" and self.statuses[gpu].get(field) == "ok"
            self._note_failure(gpu, field, status)
            if status != "ok" and (gpu, field, status) not in self._logged:
                self._logged.add((gpu, field, status))
                to_log["stopped" if stopped else status].append(self.spellings.get(field, field))
        self.statuses[gpu].update(changes)
        return to_log

    def _note_failure(self, gpu: str, field: str, status: str) -> None:
        """Update `failing` for a field whose status has changed.

        A board that never had a field is not failing. A board that has stopped reporting the field
        is.
        """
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
        """Forget which fields worked, since released GPUs may come back with other settings.

        For example, ECC may have been turned off.
        """
        self.failing.clear()
        for statuses in self.statuses.values():
            for field in _ALWAYS_REPORTED:
                statuses.pop(field, None)


def _name_devices(indexes: Sequence[str]) -> str:
    """Return a phrase such as "GPUs 0,1, switch 0" for these indexes."""
    gpus = [index for index in indexes if index.isdigit()]
    names = [f"GPU{'s' if len(gpus) > 1 else ''} {listed(gpus)}"] if gpus else []
    return ", ".join(names + [index for index in indexes if not index.isdigit()])
