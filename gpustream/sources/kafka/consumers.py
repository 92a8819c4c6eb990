"""Starts and stops aiokafka's consumers, so that a dead broker can hold up neither for long."""

import asyncio
from typing import Any

import anyio
from aiokafka import AIOKafkaConsumer

from gpustream.net import kafka

_STOP_SECONDS = 0.4
_stopping: set[asyncio.Future[None]] = set()
"""This keeps the consumers that are still stopping from being collected as garbage."""


async def start(cluster: kafka.ClusterOptions, **settings: Any) -> Any:
    """Return a consumer that is connected, and has no topics yet."""
    usual = {
        "enable_auto_commit": False,
        "request_timeout_ms": round(kafka.REQUEST_SECONDS * 1000),
        "retry_backoff_ms": 250,
        "consumer_timeout_ms": 1000,
    }
    consumer = AIOKafkaConsumer(**cluster.connection(), **usual | settings)
    try:
        await kafka.start(consumer)
    except BaseException:
        await stop(consumer)
        raise
    return consumer


async def stop(consumer: Any) -> None:
    """Stop a consumer. If its broker does not answer, that goes on until its requests time out."""
    stopping = asyncio.ensure_future(consumer.stop())
    _stopping.add(stopping)
    stopping.add_done_callback(_forget)
    with anyio.CancelScope(shield=True):
        await asyncio.wait([stopping], timeout=_STOP_SECONDS)


def _forget(stopping: asyncio.Future[None]) -> None:
    _stopping.discard(stopping)
    if not stopping.cancelled():
        stopping.exception()  # Otherwise asyncio logs it as never retrieved.
