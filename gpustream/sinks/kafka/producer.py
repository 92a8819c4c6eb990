"""Closes an aiokafka producer whose brokers may be away, which aiokafka cannot do by itself."""

import asyncio
import contextlib
from typing import Any

import anyio


async def abandon(producer: Any) -> None:
    """Close a producer without flushing it. Its own `stop` waits for ever for a pending send."""
    producer._closed = True
    sender = producer._sender.sender_task
    with anyio.CancelScope(shield=True):
        # The first cancel makes the sender wait for its requests; the second ends those.
        for _ in range(2):
            if sender:
                sender.cancel()
            with anyio.move_on_after(0.25), contextlib.suppress(Exception):
                await producer.client.close()
            if sender:
                await asyncio.wait([sender], timeout=0.25)
