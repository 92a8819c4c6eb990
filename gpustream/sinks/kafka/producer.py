"""Starting and abandoning an aiokafka producer, neither of which it does well alone."""

import asyncio
import contextlib
import logging
from collections import deque
from contextvars import ContextVar
from typing import Any

import anyio
from aiokafka.errors import KafkaError

from gpustream.sinks.base import Retry

_complaints: ContextVar[deque[str]] = ContextVar("complaints")


class _Listener(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if (complaints := _complaints.get(None)) is not None:
            complaints.append(record.getMessage())


# aiokafka logs forty lines a second about a dead broker, and only logs why it cannot connect.
_logger = logging.getLogger("aiokafka")
_logger.addHandler(_Listener(logging.WARNING))
_logger.propagate = False


async def start(producer: Any) -> None:
    complaints: deque[str] = deque(maxlen=1)
    token = _complaints.set(complaints)
    try:
        await producer.start()
    except KafkaError as error:
        raise Retry(_explain(complaints[-1] if complaints else str(error))) from None
    finally:
        _complaints.reset(token)


def _explain(complaint: str) -> str:
    complaint = complaint.strip().removesuffix(":")
    if "closed" in complaint or "reset" in complaint:
        return f"{complaint} (does the broker expect `tls` or `sasl`?)"
    return complaint


async def abandon(producer: Any) -> None:
    """Close without flushing. `stop()` waits for ever while a send is pending."""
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
