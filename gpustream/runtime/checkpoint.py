"""Gathers the state of all the agent's parts for each save, and hands it back at a start.

The store decides when to write. This module decides how much each write must hold. Encoding the
whole state is most of the cost of a save, and samples alone change nothing that a crash must not
lose, apart from the totals of running jobs. So while only samples come, a save holds just those
totals, and the whole state is saved every ten seconds.
"""

import anyio

from gpustream.runtime.downtime import Downtime
from gpustream.runtime.gpu_presence import GpuPresence
from gpustream.runtime.inputs.live import LiveInput
from gpustream.runtime.job_requests import JobRequests
from gpustream.runtime.open_drivers import OpenDrivers
from gpustream.runtime.pipeline import Pipeline
from gpustream.runtime.server_link import ServerLink
from gpustream.runtime.source_set import SourceSet
from gpustream.storage.store import State, Store

GPUS_KEY = "gpus"
"""The ids that the GPUs were given are saved under this key."""
_WHOLE_STATE_SECONDS = 10.0


class Checkpointer:
    """This is the `StateProvider` that the store asks for the state."""

    def __init__(
        self,
        store: Store,
        pipeline: Pipeline,
        live: LiveInput,
        sources: SourceSet,
        drivers: OpenDrivers,
        other_parts: tuple[GpuPresence, Downtime, JobRequests, ServerLink],
    ) -> None:
        self._store, self._pipeline, self._live = store, pipeline, live
        self._sources, self._drivers, self._other_parts = sources, drivers, other_parts
        self._saves_state = pipeline.config.policy.saves_state
        self._first_whole_save: float | None = None
        self._last_whole_save = 0.0

    def restore(self) -> None:
        """Hand the saved state to the pipeline and the sources, before anything runs."""
        self._pipeline.restore(self._saved())
        self._live.restore(self._saved())
        self._sources.restore(self._store.saved)

    def begin(self) -> None:
        """Emit the records that account for what has changed since the last run."""
        self._pipeline.wind_up_removed(self._saved())
        self._live.begin()

    def restore_late(self) -> None:
        """Merge a state that could only be read after the start, and account for it as `begin`
        does.
        """
        self._pipeline.restore(self._saved(), is_late=True)
        self._live.restore(self._saved())
        self._pipeline.wind_up_removed(self._saved())
        self._live.begin(is_late=True)

    def is_due(self) -> bool:
        """Return whether the state has changes that must be saved within a second."""
        return self._saves_state and (self._pipeline.has_running_totals() or not self._can_wait())

    def collect(self, is_routine: bool) -> State:
        """Return the state to save, which in a routine save may be only the running totals."""
        if not self._saves_state:
            return {}
        if is_routine and self._can_wait():
            return self._pipeline.running_totals()
        self._last_whole_save = anyio.current_time()
        if self._first_whole_save is None:
            self._first_whole_save = self._last_whole_save
        state = self._pipeline.take_state() | self._live.state() | self._sources.state()
        for part in self._other_parts:
            state |= part.state()
        if self._drivers.pool:
            state[GPUS_KEY] = self._drivers.pool.inventories()
        return state

    def _saved(self) -> State:
        return self._store.saved if self._saves_state else {}

    def _can_wait(self) -> bool:
        """Return whether the whole state can be left out of the next save."""
        if self._first_whole_save is None:
            return False
        # The wait grows with the run's age, so that the first baselines are saved promptly.
        wait = min(_WHOLE_STATE_SECONDS, self._last_whole_save - self._first_whole_save)
        is_recent = anyio.current_time() - self._last_whole_save < wait
        return is_recent and self._pipeline.state_can_wait()
