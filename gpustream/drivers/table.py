"""Reads a device's fields from a table that says which vendor call holds each of them.

A *route* (`FieldCall`) is one way to get a field: a *call*, which queries the library, and a
*pick*, which takes the field's value out of the answer. A table lists the routes to each field,
best first. Each call is made at most once in a poll, however many fields share it.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import pairwise
from time import perf_counter_ns, time_ns
from typing import Any, NamedTuple

from gpustream.drivers.protocol import Part, Parts, Readout, Status, Tags

Call = Callable[[Any], Any]
Pick = Callable[[Any], Any]


class FieldCall(NamedTuple):
    """This is one route to a field. Routes with the same `call` share its answer within a poll."""

    call: Call
    """This takes a device, and returns the library's answer."""
    pick: Pick
    """This takes the answer, and returns a Status or the value in gpustream's unit and type."""
    batch_ids: tuple[tuple[int, int], ...] = ()
    """If `call` reads a batch of field ids, these are the ids and scopes that this route needs."""


Table = Mapping[str, tuple[FieldCall, ...]]
"""A table maps each field to its routes, best first.

The next route is tried when one is unsupported, and also when one that shares a batched call has
failed, because that failure may be caused by another field.
"""


_Step = tuple[Call, tuple[str, ...], tuple[tuple[str, Pick], ...], bool]
"""A step holds a call, the fields whose best route uses it, their picks, and whether
`energy_joules` is one of those fields."""
_steps: dict[tuple[int, tuple[str, ...]], list[_Step]] = {}


def read_fields(
    table: Table,
    fields: tuple[str, ...],
    device: object,
    classify: Callable[[Exception], Status],
) -> Readout:
    """Read these fields of a device, and return a value or a status for each.

    `classify` turns a vendor's exception into a Status, or raises GpuLost.
    """
    values: dict[str, Any] = dict.fromkeys(fields, Status.UNSUPPORTED)
    answers: dict[Call, Any] = {}
    calls: list[tuple[tuple[str, ...], int]] = []
    energy_time_ns = 0

    def run_steps(steps: Iterable[_Step]) -> None:
        nonlocal energy_time_ns
        for call, names, picks, has_energy in steps:
            if (answer := answers.get(call)) is None:
                began_ns = perf_counter_ns()
                try:
                    answer = answers[call] = call(device)
                except Exception as error:
                    answer = answers[call] = classify(error)
                calls.append((names, perf_counter_ns() - began_ns))
            if has_energy:
                energy_time_ns = time_ns()
            if type(answer) is Status:
                values.update(dict.fromkeys(names, answer))
                continue
            for name, pick in picks:
                try:
                    values[name] = pick(answer)
                except Exception as error:
                    values[name] = classify(error)

    run_steps(_steps.get((id(table), fields)) or _plan(table, fields))
    statuses: dict[str, Status] = {}
    if Status in map(type, values.values()):
        for name in [name for name, value in values.items() if type(value) is Status]:
            for tried, (call, pick, _) in pairwise(table.get(name, ())):
                why = values[name]
                if why is not Status.UNSUPPORTED and not (why is Status.FAILED and tried.batch_ids):
                    break
                run_steps([_step(call, {name: pick})])
                if values[name] is Status.UNSUPPORTED:
                    values[name] = why
            if type(values[name]) is Status:
                statuses[name] = values.pop(name)
    # A readout has one timestamp for all its calls. It is that of the energy counter, if that was
    # read, so that a slow call for another field cannot distort the energy's rate.
    read_ns = energy_time_ns if "energy_joules" in values else time_ns()
    return Readout(read_ns, values, statuses, calls)


def _step(call: Call, picks: dict[str, Pick]) -> _Step:
    """Return the step that makes this call and applies these picks to its answer."""
    return call, tuple(picks), tuple(picks.items()), "energy_joules" in picks


def _plan(table: Table, fields: tuple[str, ...]) -> list[_Step]:
    """Group the fields by the call of their best route, and cache the result for later polls."""
    picks: dict[Call, dict[str, Pick]] = {}
    for name in fields:
        for call, pick, _ in table.get(name, ())[:1]:
            picks.setdefault(call, {})[name] = pick
    if len(_steps) >= 1024:
        _steps.clear()
    steps = [_step(call, picks_of_call) for call, picks_of_call in picks.items()]
    return _steps.setdefault((id(table), fields), steps)


@lru_cache(maxsize=1024)
def fields_among(fields: tuple[str, ...], those: tuple[str, ...]) -> tuple[str, ...]:
    """Return the members of `fields` that are also in `those`, in the same order."""
    return tuple(name for name in fields if name in those)


def attempt(call: Callable[[], Any], classify: Callable[[Exception], Status]) -> Any:
    """Return the call's result or, if it raises an exception, the Status for that exception."""
    try:
        return call()
    except Exception as error:
        return classify(error)


def collect_parts(found: Iterable[tuple[Tags, dict[str, Any]]], keep_empty: bool = True) -> Parts:
    """Build `Parts` from the tags of each part, and its value or Status for each field.

    A field counts as working if it works for any part. A part with no values is left out, unless
    `keep_empty` is true.
    """
    parts = Parts([], {})
    for tags, results in found:
        values = {name: value for name, value in results.items() if type(value) is not Status}
        if values or keep_empty:
            parts.parts.append(Part(tags, values))
        for name, value in results.items():
            if name in values or parts.statuses.get(name, Status.UNSUPPORTED) is Status.UNSUPPORTED:
                parts.statuses[name] = None if name in values else value
    return parts


def collect_subdevices(found: Iterable[tuple[Tags, Readout]]) -> Parts:
    """Build `Parts` from the readouts of MIG instances or partitions.

    A field that none of them supports gets no status here, so the GPU's own status for it applies.
    """
    parts = collect_parts((tags, {**readout.statuses, **readout.values}) for tags, readout in found)
    statuses: dict[str, Status | None] = {
        name: why for name, why in parts.statuses.items() if why is not Status.UNSUPPORTED
    }
    return parts._replace(statuses=statuses)


def above_zero(to: Pick) -> Pick:
    """Wrap a pick so that 0 counts as unsupported. An MI250's second die gives 0 for unknown."""
    return lambda raw: to(raw) if raw else Status.UNSUPPORTED


def in_64_bits(count: int) -> int | Status:
    """Return a sum or multiple of counters, or FAILED if garbage has taken it past 64 bits."""
    return count if count < 2**64 else Status.FAILED


def text(raw: str) -> str | Status:
    """Return the text without surrounding spaces, or UNSUPPORTED if it is empty or "N/A"."""
    return Status.UNSUPPORTED if raw.strip() in ("", "N/A") else raw.strip()


def celsius(raw: int) -> float | Status:
    """Return a temperature as a float, or UNSUPPORTED if it is not a plausible reading."""
    # Boards without the sensor answer 0, or all ones.
    return float(raw) if 0 < raw <= 200 else Status.UNSUPPORTED


def percent(raw: float) -> float | Status:
    """Return a percentage as a float, or UNSUPPORTED if it is not between 0 and 100."""
    return float(raw) if 0 <= raw <= 100 else Status.UNSUPPORTED
