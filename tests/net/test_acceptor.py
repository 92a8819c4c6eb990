"""Checks that grouping connections loses none, and delays none of a quiet listener."""

import socket
from types import SimpleNamespace

import anyio
import pytest

from gpustream.net import acceptor


@pytest.mark.parametrize(
    ("seconds_apart", "waits"),
    [
        pytest.param([0.5] * 8, 0, id="quiet"),
        pytest.param([0.1] * 8, 4, id="busy from the fifth on"),
        pytest.param([0.1] * 5 + [2.0] * 3, 2, id="quiet again"),
    ],
)
async def test_only_a_busy_listener_waits_for_more_connections(monkeypatch, seconds_apart, waits):
    now, slept, received = 0.0, [], []

    async def sleep(seconds):
        slept.append(seconds)

    with_own_clock = vars(anyio) | {"sleep": sleep, "current_time": lambda: now}
    with_own_clock["wait_readable"] = anyio.wait_readable
    monkeypatch.setattr(acceptor, "anyio", SimpleNamespace(**with_own_clock))
    monkeypatch.setattr(acceptor, "_BUSY_CONNECTIONS_PER_SECOND", 4)

    async def accept_one():
        with await source.accept() as connection:
            received.append(connection.recv(1)[0])

    with socket.create_server(("127.0.0.1", 0)) as listener, anyio.fail_after(60):
        source = acceptor.Acceptor(listener)
        for number, seconds in enumerate(seconds_apart):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(accept_one)
                await anyio.wait_all_tasks_blocked()  # The listener has found its backlog empty.
                now += seconds
                with socket.create_connection(listener.getsockname()) as client:
                    client.send(bytes([number]))
    assert (received, len(slept)) == (list(range(8)), waits)
