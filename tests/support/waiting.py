"""Tests wait for a condition, never for a time. The deadlines only bound a test that is failing."""

import inspect
import time

import anyio

PATIENCE = 60


def eventually(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, _never_true(condition)
        time.sleep(0.03)
    return result


async def until(condition):
    with anyio.move_on_after(PATIENCE):
        while not (result := condition()):  # noqa: ASYNC110
            await anyio.sleep(0.01)
        return result
    raise AssertionError(_never_true(condition))


def _never_true(condition):
    text = inspect.getsource(condition).strip() if inspect.isfunction(condition) else condition
    return f"this condition never came true: {text}"
