"""Reads fields from a table that says, for each, which vendor call holds it and where."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import pairwise
from time import perf_counter_ns, time_ns
from typing import Any, NamedTuple

from gpustream.drivers.protocol import Part, Parts, Readout, Status, Tags

Call = Callable[[Any], Any]
Pick = Callable[[Any], Any]


class FieldCall(NamedTuple):
    """One way to a field. Routes that have the same `call` share it within a poll."""

    call: Call
    """From a device to the vendor's answer."""
    pick: Pick
    """From that answer to the value in gpustream's unit and type, or to a Status."""
    batch_ids: tuple[tuple[int, int], ...] = ()
    """What `call` must be asked for, where it takes a list."""


Table = Mapping[str, tuple[FieldCall, ...]]
"""Each field's routes, best first.

The next route is tried when one is unsupported, and also when one that shares a batched call has
failed, because that failure may be another field's doing.
"""


_Step = tuple[Call, tuple[str, ...], tuple[tuple[str, Pick], ...], bool]
"""A call, the fields whose best route it is, their picks, and whether the energy is one."""
_steps: dict[tuple[int, tuple[str, ...]], list[_Step]] = {}


def read_fields(
    table: Table,
    fields: tuple[str, ...],
    device: object,
    classify: Callable[[Exception], Status],
) -> Readout:
    values: dict[str, Any] = dict.fromkeys(fields, Status.UNSUPPORTED)
    answers: dict[Call, Any] = {}
    calls: list[tuple[tuple[str, ...], int]] = []
    energy_time_ns = 0

    def follow(steps: Iterable[_Step]) -> None:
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

    follow(_steps.get((id(table), fields)) or _plan(table, fields))
    statuses: dict[str, Status] = {}
    if Status in map(type, values.values()):
        for name in [name for name, value in values.items() if type(value) is Status]:
            for tried, (call, pick, _) in pairwise(table.get(name, ())):
                why = values[name]
                if why is not Status.UNSUPPORTED and not (why is Status.FAILED and tried.batch_ids):
                    break
                follow([_step(call, {name: pick})])
                if values[name] is Status.UNSUPPORTED:
                    values[name] = why
            if type(values[name]) is Status:
                statuses[name] = values.pop(name)
    # One time stands for all the calls. It is the energy's, so that a slow call beside that
    # one cannot bend its rate.
    read_ns = energy_time_ns if "energy_joules" in values else time_ns()
    return Readout(read_ns, values, statuses, calls)


def _step(call: Call, picks: dict[str, Pick]) -> _Step:
    return call, tuple(picks), tuple(picks.items()), "energy_joules" in picks


def _plan(table: Table, fields: tuple[str, ...]) -> list[_Step]:
    picks: dict[Call, dict[str, Pick]] = {}
    for name in fields:
        for call, pick, _ in table.get(name, ())[:1]:
            picks.setdefault(call, {})[name] = pick
    if len(_steps) >= 1024:
        _steps.clear()
    steps = [_step(call, own) for call, own in picks.items()]
    return _steps.setdefault((id(table), fields), steps)


@lru_cache(maxsize=1024)
def among(fields: tuple[str, ...], those: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in fields if name in those)


def attempt(call: Callable[[], Any], classify: Callable[[Exception], Status]) -> Any:
    try:
        return call()
    except Exception as error:
        return classify(error)


def gather(found: Iterable[tuple[Tags, dict[str, Any]]], keep_empty: bool = True) -> Parts:
    """From each part's values and Statuses. A field works if it does for any of them."""
    parts = Parts([], {})
    for tags, results in found:
        values = {name: value for name, value in results.items() if type(value) is not Status}
        if values or keep_empty:
            parts.parts.append(Part(tags, values))
        for name, value in results.items():
            if name in values or parts.statuses.get(name, Status.UNSUPPORTED) is Status.UNSUPPORTED:
                parts.statuses[name] = None if name in values else value
    return parts


def gather_slices(found: Iterable[tuple[Tags, Readout]]) -> Parts:
    """Where MIG instances or partitions lack a field, what their GPU says of it stands."""
    parts = gather((tags, {**readout.statuses, **readout.values}) for tags, readout in found)
    own: dict[str, Status | None] = {
        name: why for name, why in parts.statuses.items() if why is not Status.UNSUPPORTED
    }
    return parts._replace(statuses=own)


def above_zero(to: Pick) -> Pick:
    """For readings where 0 means unknown, as on an MI250's second die."""
    return lambda raw: to(raw) if raw else Status.UNSUPPORTED


def in_64_bits(count: int) -> int | Status:
    """For a sum or a multiple of counters, which only garbage makes larger."""
    return count if count < 2**64 else Status.FAILED


def text(raw: str) -> str | Status:
    return Status.UNSUPPORTED if raw.strip() in ("", "N/A") else raw.strip()


def celsius(raw: int) -> float | Status:
    # Boards without the sensor answer 0, or all ones.
    return float(raw) if 0 < raw <= 200 else Status.UNSUPPORTED


def percent(raw: float) -> float | Status:
    return float(raw) if 0 <= raw <= 100 else Status.UNSUPPORTED
