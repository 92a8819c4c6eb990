"""What the `kafka` source and sink share: where to connect, and why that failed."""

import logging
import re
from collections import deque
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Annotated, Any, Literal

from aiokafka.errors import KafkaError

from gpustream.component import Check
from gpustream.errors import GpustreamError
from gpustream.net.tls import TlsOptions, strictness_advice
from gpustream.options import Credential, Options, Secret, Size, not_empty

_BROKER = re.compile(r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?")


def _brokers(entries: tuple[str, ...]) -> tuple[str, ...]:
    brokers = tuple(part.strip() for entry in entries for part in entry.split(","))
    for broker in brokers:
        match = _BROKER.fullmatch(broker)
        if not match or not 0 < int(match[1] or 9092) < 65536:
            raise ValueError("expected host:port, such as kafka:9092")
    return brokers


def _topic(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name) or name in (".", ".."):
        raise ValueError("a topic's name has up to 249 letters, digits, dots, - and _")
    return name


Topic = Annotated[str, _topic]


class SaslOptions(Options):
    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "PLAIN"
    """As the brokers' listener has it."""
    username: Annotated[str, Credential]
    """The name to log in with."""
    password: Secret
    """Its password."""


class ClusterOptions(Options):
    brokers: Annotated[tuple[str, ...], not_empty, _brokers]
    """`host:port`, as a list or separated by commas."""
    max_message_size: Size = 1_000_000
    """A sink rejects a larger record, and a source skips a larger message."""
    client_id: str = "gpustream"
    """What the brokers know this client as."""
    tls: bool | TlsOptions = False
    """`true` trusts the system's authorities."""
    sasl: SaslOptions | None = None
    """Logs in with a name and a password."""

    def check_tls(self, check: Check) -> None:
        if isinstance(self.tls, TlsOptions):
            self.tls.check(check)

    def connection(self) -> dict[str, Any]:
        """How aiokafka is told where and how to connect."""
        protocol = "SSL" if self.tls else "PLAINTEXT"
        settings: dict[str, Any] = {
            "bootstrap_servers": list(self.brokers),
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


_complaints: ContextVar[deque[str]] = ContextVar("complaints")


class _Listener(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if (complaints := _complaints.get(None)) is not None:
            complaints.append(record.getMessage())


# aiokafka logs forty lines a second about a dead broker, and only logs why it cannot connect.
_logger = logging.getLogger("aiokafka")
_logger.addHandler(_Listener(logging.WARNING))
_logger.propagate = False
# A request that is given up goes on in a task of aiokafka's, whose failure nobody looks at.
logging.getLogger("asyncio").addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], KafkaError))
)


async def start(client: Any) -> None:
    """A producer or a consumer. Raises GpustreamError."""
    complaints: deque[str] = deque(maxlen=1)
    token = _complaints.set(complaints)
    try:
        await client.start()
    except KafkaError as error:
        raise GpustreamError(_explain(complaints[-1] if complaints else str(error))) from None
    finally:
        _complaints.reset(token)


async def partition_counts(client: Any, topics: Sequence[str], advice: str = "") -> list[int]:
    """Raises GpustreamError. It asks for all topics, since asking for one can create it."""
    cluster = await client.fetch_all_metadata()
    if missing := set(topics) - cluster.topics():
        problem = f"the topic {missing.pop()!r} does not exist, or this user may not see it"
        raise GpustreamError(problem + advice)
    return [len(cluster.partitions_for_topic(topic) or ()) for topic in topics]


def _explain(complaint: str) -> str:
    complaint = complaint.strip().removesuffix(":")
    # Where aiokafka has logged no cause, the broker has taken the connection and then hung up.
    if "closed" in complaint or "reset" in complaint or "Unable to bootstrap" in complaint:
        return f"{complaint} (does the broker expect `tls` or `sasl`?)"
    return complaint + strictness_advice(complaint, "`strict: false` under `tls`")
