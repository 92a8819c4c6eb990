"""Tells from an NVIDIA GPU's samples that it has been reset.

NVIDIA's driver logs no reset, so it has to be inferred, and a wrong guess would call a broken GPU
healthy. Three things must all be true:

1. The energy counter has started again. A single odd reading does not count.
2. Nothing that a reset would have cleared still stands, such as a pending row remap.
3. The restart has no other explanation. Without persistence mode the counter also starts again
   whenever the last program lets go of the GPU, so there a pending repair must have been carried
   out as well.
"""

from gpustream.alerts.state import SeriesState
from gpustream.records import Record

# No GPU draws this much power, and no driver takes this long to start. Together they bound the
# energy that a counter can hold if it has only just started again.
_MOST_WATTS = 3000
_START_SECONDS = 30
# The agent has to let go of a GPU for a reset, so a real one leaves a gap in the samples. After a
# shorter gap than this, the next sample has to confirm that the counter started again.
_GAP_US = 10_000_000

_ERROR_COUNT = "ecc_uncorrectable_errors"
_CLEARED_BY_A_RESET = (
    _ERROR_COUNT,
    "row_remap_pending",
    "page_retirement_pending",
    "channel_repair_pending",
    "tpc_repair_pending",
    "recovery_action",
)


def time_of_reset(state: SeriesState, sample: Record) -> int | None:
    """Return the latest time at which the GPU can have been reset, if this sample shows a reset."""
    if sample.tags.get("vendor") == "amd":  # amdgpu reports resets, and its counter can wrap.
        return None
    if state.alerts or state.faults_seen:
        _note_standing_faults(state, sample)
    if (restart_us := _time_of_restart(state, sample)) is None:
        return None
    state.restarted_us = sample.time_us
    was_repaired = any(name != _ERROR_COUNT for name in state.faults_seen)
    if awaits_reset(state) or (state.lacks_persistence_mode and not was_repaired):
        return None
    state.faults_seen = {}
    return restart_us


def awaits_reset(state: SeriesState, apart_from: str = "") -> bool:
    """Return whether the GPU still shows something that a reset would have cleared."""
    return any(stands for name, stands in state.faults_seen.items() if name != apart_from)


def _note_standing_faults(state: SeriesState, sample: Record) -> None:
    """Keep track, while the GPU has alerts, of the fields that a reset would clear."""
    if not state.alerts:
        state.faults_seen = {}
        return
    if (mode := sample.values.get("persistence_mode")) is not None:
        state.lacks_persistence_mode = not mode
    for name in _CLEARED_BY_A_RESET:
        value = sample.values.get(name)
        if value or (value is not None and name in state.faults_seen):
            state.faults_seen[name] = bool(value)


def _time_of_restart(state: SeriesState, sample: Record) -> int | None:
    """Return the latest time at which the energy counter can have restarted, if it has."""
    joules, now = sample.values.get("energy_joules"), sample.time_us
    then_us, before = state.energy or (-1, 0.0)
    # A GPU that runs has used some energy, so 0 is a failed reading.
    if not isinstance(joules, float) or not joules or now <= then_us:
        return None
    most_since_then = ((now - then_us) / 1e6 + _START_SECONDS) * _MOST_WATTS
    has_restarted = joules < 0.9 * before and joules <= most_since_then
    if has_restarted and now - then_us < _GAP_US and not state.energy_fell:
        state.energy_fell = True
        return None
    state.energy, state.energy_fell = (now, joules), False
    return max(then_us, now - round(joules / _MOST_WATTS * 1e6)) if has_restarted else None
