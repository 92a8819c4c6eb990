"""Counts the time that the agent was down, and its unclean stops, for `gpustream status`."""

import logging

from gpustream.node import now_us
from gpustream.storage.store import State
from gpustream.units import format_span

logger = logging.getLogger(__name__)

_KEY = "downtime"


class Downtime:
    """This carries its totals from each run to the next, in the saved state."""

    def __init__(self) -> None:
        self.seconds = 0.0
        """This is the total time between the runs that have used this state."""
        self.unclean_stops = 0
        self._is_counted = self._is_running = False

    def begin(self, saved: State) -> None:
        """Add the time since the last run's last save, and warn if that run was killed."""
        self._is_counted = self._is_running = True
        if not (last := saved.get(_KEY)):
            return
        seconds = max(now_us() - last["time_us"], 0) / 1e6
        self.seconds = round(last["seconds"] + seconds, 3)
        self.unclean_stops = last["unclean_stops"]
        if last["is_running"]:
            self.unclean_stops += 1
            logger.warning(
                "the last run did not stop cleanly, so its last samples may be missing; "
                "nothing was sampled for up to %s",
                format_span(seconds),
            )

    def note_clean_stop(self) -> None:
        """Make the last save say that this run was not killed."""
        self._is_running = False

    def state(self) -> State:
        """Return what to save. A run that only reads recordings leaves the totals as they are."""
        totals = {"seconds": self.seconds, "unclean_stops": self.unclean_stops}
        now = {"time_us": now_us(), "is_running": self._is_running}
        return {_KEY: {"v": 1} | totals | now} if self._is_counted else {}
