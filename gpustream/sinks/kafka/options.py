"""The options of the `kafka` sink."""

import re
from typing import Annotated, Any, Literal

from gpustream.clients.tls import TlsOptions
from gpustream.options import OptionError, Options, Secret, Size, not_empty
from gpustream.records import KINDS, Kind
from gpustream.sinks.base import SinkOptions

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
    username: str
    password: Secret


class KafkaOptions(SinkOptions):
    brokers: Annotated[tuple[str, ...], not_empty, _brokers]
    topic: Topic | Annotated[dict[Literal[Kind, "default"], Topic], not_empty]
    format: Literal["json", "line"] = "json"
    compression: Literal["none", "gzip", "snappy", "lz4", "zstd"] = "gzip"
    max_message_size: Size = 1_000_000
    client_id: str = "gpustream"
    tls: bool | TlsOptions = False
    sasl: SaslOptions | None = None

    def __post_init__(self) -> None:
        for kind in self.records or ():
            if kind not in self.topics():
                raise OptionError(f"`records` has {kind}, which needs a topic here", "topic")

    def topics(self) -> dict[Kind, str]:
        if isinstance(self.topic, str):
            return dict.fromkeys(KINDS, self.topic)
        default = self.topic.get("default")
        return {kind: name for kind in KINDS if (name := self.topic.get(kind, default))}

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
