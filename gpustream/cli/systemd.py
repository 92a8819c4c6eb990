"""Tells systemd that the agent is ready, and that it is alive."""

import contextlib
import os
import socket

import anyio

from gpustream.runtime.agent import Agent


async def report(agent: Agent) -> None:
    """Notify systemd when the agent is ready, at intervals for its watchdog, and when it stops.

    This runs on the event loop on purpose. A stalled loop is the one failure that the agent cannot
    recover from by itself, and the watchdog then restarts it.
    """
    # The variable is removed, so that no child process can send notifications in the agent's name.
    if not (address := os.environ.pop("NOTIFY_SOCKET", "")):
        return
    period_us = os.environ.get("WATCHDOG_USEC", "")
    seconds = int(period_us) / 3e6 if period_us.isdecimal() and int(period_us) else None
    await agent.started.wait()
    _send(address, b"READY=1")
    while not agent.stopping.is_set():
        with anyio.move_on_after(seconds):
            await agent.stopping.wait()
        _send(address, b"WATCHDOG=1")
    _send(address, b"STOPPING=1")


def _send(address: str, message: bytes) -> None:
    """Send one notification without waiting. A leading `@` marks an abstract socket's address."""
    if address.startswith("@"):
        address = "\0" + address[1:]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, contextlib.suppress(OSError):
        sender.sendto(message, socket.MSG_DONTWAIT, address)
