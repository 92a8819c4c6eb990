"""Implements the `server` sink, which sends an agent's records straight to `gpustream server`."""

from typing import Annotated

import msgspec

from gpustream.component import Check
from gpustream.formats import jsonl
from gpustream.net.http import server_url
from gpustream.records import KINDS, Kind, Record
from gpustream.sinks.base import PartlyRejected, Sink, Unavailable
from gpustream.sinks.http import Poster, PostOptions
from gpustream.wording import shorten


def _url(text: str) -> str:
    return server_url(text, "http://head:9410", "v1(/records)?")


class ServerSinkOptions(PostOptions):
    """These are the options of the `server` sink."""

    url: Annotated[str, _url]
    """The server's address, such as `http://head:9410`. Its `agent_token` goes in `token`."""

    def __post_init__(self) -> None:
        self.check_against([self.url])


class _Receipt(msgspec.Struct):
    """This is the server's answer, once all that it has accepted is on its disk."""

    accepted: int
    rejected: list[int]
    """These are the positions of the records that it will never take."""
    reason: str = ""


class Server(Sink):
    """This sink posts alerts, events, jobs and heartbeats to a cluster's server, in order."""

    options: ServerSinkOptions
    keeps_strict_order = feeds_other_pipelines = True
    # The positions of this many rejected records fit in the part of an answer that is read.
    most_at_once = 500
    ping_interval = 60.0

    def __init__(self, options: ServerSinkOptions) -> None:
        super().__init__(options)
        self._poster = Poster(f"{options.url}/v1/records", options, "application/x-ndjson")

    def kinds(self) -> tuple[Kind, ...]:
        return self.options.records or tuple(kind for kind in KINDS if kind != "sample")

    def check(self, check: Check) -> None:
        self.options.check_tls(check)
        if "sample" in self.kinds():
            check.error("the server takes no samples; heartbeats carry a summary", "records")
        if "heartbeat" not in self.kinds():
            check.warn("without `heartbeat`, the server calls this host unknown", "records")

    async def probe(self, host: str) -> str:
        try:
            await self.ping()
        finally:
            await self.close()
        return "the server has accepted an empty test post"

    async def write(self, records: list[Record]) -> None:
        answer = await self._poster.post(jsonl.encode_lines(records), reads_whole_answer=True)
        try:
            receipt = msgspec.json.decode(answer.body, type=_Receipt)
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
            message = f"{self.options.url} does not answer like a gpustream server; check the url"
            raise Unavailable(message) from None
        if receipt.rejected:
            raise PartlyRejected(
                shorten(self.options.redact(receipt.reason), 300), receipt.rejected
            )

    async def ping(self) -> None:
        await self.write([])

    async def close(self) -> None:
        await self._poster.close()
