"""Defines the `server` source, which makes its pipeline the server of a whole cluster."""

import ipaddress
from typing import Annotated, Literal

from gpustream.component import Check
from gpustream.net import kafka
from gpustream.net.listen_options import Address, Listen, ServerTls, Token
from gpustream.options import Duration, OptionError, between, not_empty
from gpustream.records import Value
from gpustream.sources.base import Batch, Source, SourceContext, SourceOptions, services_of
from gpustream.sources.services import RunningServer, SourceTraits
from gpustream.units import format_duration


class ServerKafkaOptions(kafka.ClusterOptions):
    """These options say which topics the server reads."""

    topic: Annotated[tuple[kafka.Topic, ...], not_empty]
    """The topic, or a list of topics, to which the agents send their alerts, events and jobs."""
    from_: Literal["recent", "earliest", "latest"] = "recent"
    """The place to start in a topic that this server has never read. `recent` is a million
    messages before its end."""


class ServerOptions(SourceOptions):
    """These are the options of the `server` source."""

    listen: Listen = Address("127.0.0.1", 9410)
    """The address for agents, commands and browsers: a port on loopback, `HOST:PORT`,
    `[IPV6]:PORT`, or `:PORT` for every interface. Any but loopback needs both tokens."""
    agent_token: Token | None = None
    """The token with which agents send their records. It can do nothing else."""
    user_token: Token | None = None
    """The token with which people sign in, and which commands take from `$GPUSTREAM_TOKEN`."""
    tls: ServerTls | None = None
    """The certificate with which to serve HTTPS. Renewed files are picked up within a minute."""
    kafka: ServerKafkaOptions | None = None
    """The brokers and topics from which to read the agents' records, besides those that they post.
    """
    group_wait: Annotated[Duration, between(0, 60, format_duration)] = 3.0
    """How long a webhook's page waits for more alerts of the same cause. With 0, each alert is sent
    by itself."""
    max_hosts: Annotated[int, between(1, 100_000)] = 20_000
    """The most hosts that the server keeps. The records of any more are refused."""
    demo: bool = False
    """Whether to make up 64 nodes, with a month of history, in a database that is not kept."""

    def __post_init__(self) -> None:
        if self.agent_token and self.agent_token == self.user_token:
            raise OptionError(
                "must differ from the agents' token, which every node has", "user_token"
            )
        if not self.is_on_loopback and not (self.agent_token and self.user_token):
            raise OptionError(
                "any address but loopback needs two tokens: `agent_token` for the agents, and "
                "`user_token` for people",
                "listen",
            )
        if self.demo and self.kafka:
            raise OptionError("the demo must not be mixed with real records", "demo")

    @property
    def is_on_loopback(self) -> bool:
        """This is true if only this machine can connect."""
        return is_loopback(self.listen.host)


def is_loopback(host: str) -> bool:
    """Return whether a name or an address surely means this machine, without looking it up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class ServerSource(Source):
    """This source takes the records of a cluster's agents, and gives the sinks what is to be paged.

    Each sink gets alerts of its own, so there is no one stream of batches for `read` to return.
    `read` instead runs the server, until that fails or is cancelled.
    """

    options: ServerOptions
    traits = SourceTraits(is_server=True)

    def __init__(self, options: ServerOptions) -> None:
        super().__init__(options)
        self._server: RunningServer | None = None

    def is_simulated(self) -> bool:
        return self.options.demo

    def check(self, check: Check) -> None:
        check.claim("server", "a pipeline can have only one `server` source", "type")
        check.claim(("listen", self.options.listen), "another component listens here", "listen")
        if (cluster := self.options.kafka) and not isinstance(cluster.tls, bool):
            try:
                cluster.tls.context()
            except OptionError as error:
                check.error(str(error), "kafka", "tls", *error.place)

    async def probe(self, context: SourceContext) -> str:
        """Check that the address is free and that the topics exist, without opening the history."""
        from gpustream.net.server import try_binding
        from gpustream.sources.kafka.topics import Topics

        found = [try_binding(self.options.listen)]
        if cluster := self.options.kafka:
            for name in cluster.topic:
                topics = Topics(cluster, (name,))
                try:
                    await topics.open()
                finally:
                    await topics.close()
                found.append(f"found {name}")
        return "; ".join(found)

    async def open(self, context: SourceContext) -> None:
        open_server = services_of(context).open_server
        assert open_server
        self._server = await open_server(self.options)

    async def read(self) -> Batch | None:
        assert self._server
        await self._server.serve()
        return None

    def blind_spot(self) -> str | None:
        return self._server.blind_spot() if self._server else None

    def outage(self) -> str | None:
        return self._server.outage() if self._server else None

    def figures(self) -> dict[str, Value]:
        return self._server.figures() if self._server else {}

    async def close(self) -> None:
        server, self._server = self._server, None
        if server:
            await server.close()
