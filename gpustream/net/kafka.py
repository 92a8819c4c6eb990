"""Provides what the `kafka` source and sink share: options, connecting, and the partitioner."""

import contextlib
import logging
import random
import re
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple

import anyio
from aiokafka import TopicPartition
from aiokafka.errors import KafkaError
from aiokafka.partitioner import murmur2

from gpustream.component import Check
from gpustream.errors import GpustreamError
from gpustream.net.tls import TlsOptions, strictness_advice
from gpustream.options import Credential, Options, Secret, Size, not_empty

REQUEST_SECONDS = 5.0
"""A request that a working broker answers at once is given up after this long."""
_BROKER = re.compile(r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?")


def _brokers(entries: tuple[str, ...]) -> tuple[str, ...]:
    """Split the entries at commas, and check that each is a broker's address."""
    brokers = tuple(part.strip() for entry in entries for part in entry.split(","))
    for broker in brokers:
        match = _BROKER.fullmatch(broker)
        if not match or not 0 < int(match[1] or 9092) < 65536:
            raise ValueError("expected host:port, such as kafka:9092")
    return brokers


def _topic(name: str) -> str:
    """Check that Kafka allows this name for a topic."""
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name) or name in (".", ".."):
        raise ValueError("a topic's name has up to 249 letters, digits, dots, - and _")
    return name


Topic = Annotated[str, _topic]


class SaslOptions(Options):
    """These options say how to log in to the brokers."""

    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "PLAIN"
    """The SASL mechanism, which must be one that the brokers' listener accepts."""
    username: Annotated[str, Credential]
    """The name to log in with."""
    password: Secret
    """The password for `username`."""


class ClusterOptions(Options):
    """These options say how to reach a Kafka cluster."""

    brokers: Annotated[tuple[str, ...], not_empty, _brokers]
    """The brokers to connect to first, each as `host:port`, in a list or separated by commas."""
    max_message_size: Size = 1_000_000
    """The size of the largest message. A sink rejects a larger record, and a source skips a larger
    message."""
    client_id: str = "gpustream"
    """The name by which the brokers know this client."""
    tls: bool | TlsOptions = False
    """Whether to use TLS, or its settings. `true` trusts the system's certificate authorities."""
    sasl: SaslOptions | None = None
    """The name and password with which to log in."""

    def check_tls(self, check: Check) -> None:
        """Report any file under `tls` that cannot be used."""
        if isinstance(self.tls, TlsOptions):
            self.tls.check(check)

    def connection(self) -> dict[str, Any]:
        """Return the keyword arguments with which an aiokafka producer or consumer connects."""
        protocol = "SSL" if self.tls else "PLAINTEXT"
        settings: dict[str, Any] = {
            # In a fixed order, a first broker that hangs would use up every attempt's time.
            "bootstrap_servers": random.sample(self.brokers, len(self.brokers)),
            "client_id": self.client_id,
            "security_protocol": "SASL_" + protocol if self.sasl else protocol,
        }
        if self.tls:
            settings["ssl_context"] = (TlsOptions() if self.tls is True else self.tls).context()
        if self.sasl:
            settings["sasl_mechanism"] = self.sasl.mechanism
            settings["sasl_plain_username"] = self.sasl.username
            settings["sasl_plain_password"] = self.sasl.password.reveal()
        return settings


class SourceOfPipeline(NamedTuple):
    """A `kafka` source claims this, so that a `kafka` sink can tell if it writes to its topics."""

    cluster: ClusterOptions
    topics: tuple[str, ...]
    origin: str
    """The alerts that the pipeline's copies raise have an `origin` that begins with this."""


_warnings: ContextVar[deque[str]] = ContextVar("warnings")


class _WarningCollector(logging.Handler):
    """This log handler collects aiokafka's warnings for the `start` call that caused them."""

    def emit(self, record: logging.LogRecord) -> None:
        if (warnings := _warnings.get(None)) is not None:
            warnings.append(record.getMessage())


# aiokafka logs forty lines a second about a dead broker, so its log is kept out of the agent's. But
# its exceptions do not say why it cannot connect, so `start` takes the reason from that log.
_logger = logging.getLogger("aiokafka")
_logger.addHandler(_WarningCollector(logging.WARNING))
_logger.propagate = False
# A cancelled request goes on in a task of aiokafka's. Nothing awaits that task, so asyncio would
# log its failure.
logging.getLogger("asyncio").addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], KafkaError))
)


async def start(client: Any) -> None:
    """Connect any of aiokafka's clients. Raise GpustreamError with the reason if that fails."""
    warnings: deque[str] = deque(maxlen=1)
    token = _warnings.set(warnings)
    try:
        await (client.start() if hasattr(client, "start") else client.bootstrap())
    except KafkaError as error:
        raise GpustreamError(_explain(warnings[-1] if warnings else str(error))) from None
    finally:
        _warnings.reset(token)


@contextlib.asynccontextmanager
async def admin_client(cluster: ClusterOptions) -> AsyncIterator[Any]:
    """Connect an admin client for a few requests."""
    from aiokafka.admin import AIOKafkaAdminClient  # An agent on a node never needs it.

    timeout_ms = round(REQUEST_SECONDS * 1000)
    admin = AIOKafkaAdminClient(**cluster.connection(), request_timeout_ms=timeout_ms)
    try:
        await start(admin)
        yield admin
    finally:
        with anyio.move_on_after(1, shield=True):
            await admin.close()


def has_leader(metadata: Any, partition: TopicPartition) -> bool:
    """Return whether a client's metadata names a leader for the partition."""
    return metadata.leader_for_partition(partition) not in (None, -1)


@lru_cache(maxsize=16384)
def hash_of(host: str) -> int:
    """Return the number whose remainder chooses a host's partition, as it does in Java's client."""
    return int(murmur2(host.encode())) & 0x7FFFFFFF


async def partition_counts(client: Any, topics: Sequence[str], advice: str = "") -> list[int]:
    """Return how many partitions each topic has, or raise GpustreamError if one is missing.

    `advice` is added to that error. The brokers are asked about all their topics, since asking
    about a single one can create it.
    """
    cluster = await client.fetch_all_metadata()
    if missing := set(topics) - cluster.topics():
        problem = f"the topic {missing.pop()!r} does not exist, or this user may not see it"
        raise GpustreamError(problem + advice)
    return [len(cluster.partitions_for_topic(topic) or ()) for topic in topics]


def _explain(warning: str) -> str:
    """Return aiokafka's reason for a failed connection, with a hint where one applies."""
    warning = warning.strip().removesuffix(":")
    if refused := re.match(r'Unable connect to "(.+)": .*Connect call failed', warning):
        return f"no broker answers at {refused[1]}"
    # Where aiokafka has logged no cause, the broker has taken the connection and then hung up.
    if "closed" in warning or "reset" in warning or "Unable to bootstrap" in warning:
        return f"{warning} (does the broker expect `tls` or `sasl`?)"
    return warning + strictness_advice(warning, "`strict: false` under `tls`")
