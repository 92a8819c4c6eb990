"""Turns the result of a search for a cycle into the values of a record."""

from gpustream.profiling.cycles import CycleFinding
from gpustream.records import Value


def cycle_values(cycle: CycleFinding, peak: float) -> dict[str, Value]:
    """Return the values that describe a cycle, and the field's peak.

    With too little data it is unknown whether there is a cycle, so `cyclic` is left out.
    """
    values: dict[str, Value] = {}
    if cycle.verdict != "too_little_data":
        values["cyclic"] = int(cycle.verdict == "cyclic")
    if cycle.period is not None and cycle.strength is not None:
        values["cycle_period_seconds"] = float(f"{cycle.period:.4g}")
        values["cycle_strength"] = round(cycle.strength, 3)
    return values | {"cycle_peak": float(peak)}
