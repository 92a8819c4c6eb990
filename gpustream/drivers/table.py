"""Reads fields from a table that says, for each, which vendor call holds it and where."""

import time
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from gpustream.drivers.protocol import Part, Parts, Readout, Status, Tags, Values

Call = Callable[[Any], Any]
Pick = Callable[[Any], Any]


class Route(NamedTuple):
    """One way to a field. Routes that have the same `call` share it within a poll."""

    call: Call
    """From a device to the vendor's answer."""
    pick: Pick
    """From that answer to the value in gpustream's unit and type, or to a Status."""
    batch_ids: tuple[tuple[int, int], ...] = ()
    """What `call` must be asked for, where it takes a list."""


Table = Mapping[str, tuple[Route, ...]]
"""Each field's routes, best first. The next is tried only when one is unsupported."""


def read_fields(
    table: Table,
    fields: tuple[str, ...],
    device: object,
    classify: Callable[[Exception], Status],
) -> Readout:
    values: Values = {}
    statuses: dict[str, Status] = {}
    answers: dict[Call, tuple[Any, int, int, list[str]]] = {}
    energy_time_ns = 0
    for name in fields:
        value: Any = Status.UNSUPPORTED
        for call, pick, _ in table.get(name, ()):
            if call not in answers:
                began_ns = time.perf_counter_ns()
                try:
                    answer = call(device)
                except Exception as error:
                    answer = classify(error)
                answers[call] = answer, time.time_ns(), time.perf_counter_ns() - began_ns, []
            answer, time_ns, _, users = answers[call]
            users.append(name)
            try:
                value = answer if type(answer) is Status else pick(answer)
            except Exception as error:
                value = classify(error)
            if value is not Status.UNSUPPORTED:
                break
        if type(value) is Status:
            statuses[name] = value
        else:
            values[name] = value
            if name == "energy_joules":
                energy_time_ns = time_ns
    calls = [(tuple(users), took_ns) for _, _, took_ns, users in answers.values()]
    # One time stands for all the calls. It is the energy's, so that a slow call beside that
    # one cannot bend its rate.
    return Readout(energy_time_ns or time.time_ns(), values, statuses, calls)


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


def text(raw: str) -> str | Status:
    return Status.UNSUPPORTED if raw.strip() in ("", "N/A") else raw.strip()


def celsius(raw: int) -> float | Status:
    # Boards without the sensor answer 0, or all ones.
    return float(raw) if 0 < raw <= 200 else Status.UNSUPPORTED


def percent(raw: float) -> float | Status:
    return float(raw) if 0 <= raw <= 100 else Status.UNSUPPORTED
