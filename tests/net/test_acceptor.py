"""Checks that grouping connections loses none, and delays none of a quiet listener."""

import socket

import anyio
import pytest

from gpustream.net import acceptor


@pytest.mark.parametrize(
    ("connections", "busy_rate", "gather_seconds"),
    [pytest.param(20, 100, 3600, id="quiet"), pytest.param(20, 2, 0.01, id="busy")],
)
async def test_every_connection_is_accepted_in_its_turn(
    monkeypatch, connections, busy_rate, gather_seconds
):
    monkeypatch.setattr(acceptor, "_BUSY_CONNECTIONS_A_SECOND", busy_rate)
    monkeypatch.setattr(acceptor, "_GATHER_SECONDS", gather_seconds)
    received = []

    async def serve(source):
        for _ in range(connections):
            with await source.accept() as connection:
                received.append(connection.recv(1)[0])

    with socket.create_server(("127.0.0.1", 0)) as listener, anyio.fail_after(60):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(serve, acceptor.Acceptor(listener))
            for number in range(connections):
                await anyio.wait_all_tasks_blocked()  # The listener has found its backlog empty.
                with socket.create_connection(listener.getsockname()) as client:
                    client.send(bytes([number]))
    assert received == list(range(connections))
