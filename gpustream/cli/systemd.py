"""Tells systemd that the agent is ready, and that it is alive."""

import contextlib
import os
import socket

import anyio

from gpustream.runtime.agent import Agent


async def report(agent: Agent) -> None:
    """From the event loop, whose stalling is the one failure that the agent cannot mend."""
    # Taken out, so that no child process speaks for the agent.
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
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as own, contextlib.suppress(OSError):
        own.sendto(
            message, socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address
        )
