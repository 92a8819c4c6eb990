"""Builds the record that resolves an alert, for every part of gpustream that ends one."""

from gpustream.records import RESOLVED, Record, Value

NO_LONGER_THE_CASE = "this is no longer the case"
SUPERSEDED = "a newer alert has replaced this one"


def resolved_values(
    firing: dict[str, Value], reason: str, how: str, replaces_message: bool = False
) -> dict[str, Value]:
    """Return the values of a resolution, given those of its firing.

    `reason` is the one word that programs read. `how` says the same to people, and is added to the
    firing's message, so that the resolution can be understood by itself.
    """
    message = how if replaces_message else f"{firing.get('message', '')}; {how}"
    return firing | {"state": RESOLVED, "message": message, "reason": reason}


def resolution(firing: Record, time_us: int, reason: str, how: str) -> Record:
    """Return the record that resolves `firing`. It is always later than the firing."""
    values = resolved_values(firing.values, reason, how)
    return Record("alert", max(time_us, firing.time_us + 1), firing.tags, values)
