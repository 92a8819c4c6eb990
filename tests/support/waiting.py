"""Waiting for a condition, never for a time. The deadlines only bound a test that is failing."""

import time

import anyio

PATIENCE = 60


def eventually(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.03)
    return result


async def until(condition):
    with anyio.fail_after(PATIENCE):
        while not (result := condition()):  # noqa: ASYNC110
            await anyio.sleep(0.01)
    return result
