"""Keeps a plugin's mistakes from spreading to the rest of the pipeline."""

import logging
import math
from collections.abc import Iterable

from gpustream.config.registry import is_built_in
from gpustream.formats import jsonl
from gpustream.records import Record
from gpustream.sources.base import Source
from gpustream.throttle import Throttle
from gpustream.transforms.base import Transform

logger = logging.getLogger(__name__)


class PluginGuard:
    """This checks the records that one component makes, and counts and logs its failures.

    One malformed record could spoil a whole batch for every sink. A built-in component's records
    are not checked, because that would cost more than the rest of the pipeline does.
    """

    def __init__(self, component: Source | Transform) -> None:
        self.is_trusted = is_built_in(component)
        self.left_out = 0
        """This counts the malformed records that the component has made."""
        self.bypassed = 0
        """This counts the records that went on unchanged because the transform raised."""
        self.failed_at = -math.inf
        """The transform last raised at this monotonic time."""
        self._name = component.options.name
        self._throttle = Throttle()
        self._errors = 0

    def admit(self, records: list[Record], known_good: Iterable[Record] = ()) -> list[Record]:
        """Return the records that are well formed. Those in `known_good` are not checked again."""
        if self.is_trusted:
            return records
        unchanged = set(map(id, known_good))
        admitted = []
        for record in records:
            try:
                admitted.append(record if id(record) in unchanged else jsonl.checked(record))
            except jsonl.BadRecord as error:
                self.left_out += 1
                self.log_error(f"made a bad record, which is left out: {error}")
        return admitted

    def log_error(self, message: str) -> None:
        """Log a failure of the component, unless one was logged a moment ago."""
        self._errors += 1
        if self._throttle.allows():
            logger.error("%s: %s (%d so far)", self._name, message, self._errors)
