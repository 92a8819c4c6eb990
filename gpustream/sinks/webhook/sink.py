"""Implements the `webhook` sink, which sends one POST request for each record."""

import re
from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple
from urllib.parse import parse_qs, urlsplit

import anyio

from gpustream.component import Check
from gpustream.formats import jsonl
from gpustream.net import redaction
from gpustream.net.http import split_url
from gpustream.options import OptionError, Secret
from gpustream.records import Kind, Record
from gpustream.sinks.base import Sink
from gpustream.sinks.http import Poster, PostOptions
from gpustream.sinks.webhook import discord, slack, teams

Format = Literal["json", "slack", "teams", "discord"]

# Slack takes one message a second, and does not promise to show any that come faster.
_SLACK_GAP_SECONDS = 1.0

_ENCODERS: dict[Format, Callable[[Record], bytes]] = {
    "json": jsonl.encode,
    "slack": slack.encode,
    "teams": teams.encode,
    "discord": discord.encode,
}


class _ChatService(NamedTuple):
    """This describes a chat service, which refuses other formats or silently discards them."""

    name: str
    address: str
    """This pattern matches the host and path of the service's URLs."""
    formats: tuple[Format, ...]
    """These are the formats that the service shows. The first is the default."""


_DISCORD_WEBHOOK = r"(\w+\.)?discord(app)?\.com/api(/v\d+)?/webhooks/[^/]+/[^/]+"
_DISCORD_AS_SLACK = _ChatService("Discord's /slack URL", _DISCORD_WEBHOOK + "/slack/?", ("slack",))
# A flow that someone wrote to read the record has the same kind of URL as one that posts a card.
_WORKFLOW = _ChatService(
    "a Teams workflow",
    r"[^/]+\.(logic\.azure|api\.powerplatform)\.(com|us|cn)/(.*/)?workflows/.*",
    ("teams", "json"),
)
_SERVICES = (
    _ChatService("Slack", r"hooks\.slack(-gov)?\.com/services/.*", ("slack",)),
    _ChatService("Discord", _DISCORD_WEBHOOK + "/?", ("discord",)),
    _ChatService("a Teams connector", r"[^/]+\.webhook\.office\.com/.*", ("teams", "slack")),
    _DISCORD_AS_SLACK,
    _WORKFLOW,
)


def _url(url: Secret) -> Secret:
    """Check the URL, and return it without any surrounding whitespace."""
    split_url(text := url.reveal().strip(), "https://hooks.example.com/gpus")
    return Secret(text)


class WebhookOptions(PostOptions):
    """These are the options of the `webhook` sink."""

    # A chat service's URL is its password.
    url: Annotated[Secret, _url]
    """Where to post. Logs show only its server. Redirects are not followed."""
    format: Format | None = None
    """`json` is the record. The others are messages for those chat services, in which no markup or
    mention acts. Default: that of the service whose `url` this is, else `json`."""

    def __post_init__(self) -> None:
        self.check_against([self.url.reveal()])
        service = self.service()
        if service is _WORKFLOW and self.format not in service.formats:
            raise OptionError(
                "a Teams workflow accepts any post, and shows only cards; write `format: teams`, "
                "or `format: json` for a flow of your own that reads the record",
                "format",
            )
        if service and self.format and self.format not in service.formats:
            advice = f"write `format: {service.formats[0]}`"
            raise OptionError(f"{service.name} does not take this format; {advice}", "format")

    def service(self) -> _ChatService | None:
        """Return the chat service that `url` belongs to, if it is a known one."""
        parts = urlsplit(self.url.reveal())
        address = f"{parts.hostname}{parts.path}"
        return next((known for known in _SERVICES if re.fullmatch(known.address, address)), None)

    def secrets(self) -> list[str]:
        return super().secrets() + redaction.secrets_of_url(self.url.reveal())


class Webhook(Sink):
    """This sink posts each record to a URL, as JSON or as a chat message."""

    options: WebhookOptions
    pages = sends_message_per_alert = True
    most_at_once = 1
    ping_interval = 30.0

    def __init__(self, options: WebhookOptions) -> None:
        super().__init__(options)
        url, service = options.url.reveal(), options.service()
        name = options.format or (service.formats[0] if service else "json")
        self._encode = _ENCODERS[name]
        if service is _DISCORD_AS_SLACK:
            self._encode = discord.encode_for_slack_url
        self._poster = Poster(_with_confirmation(url) if name == "discord" else url, options)
        self._least_gap = self._next_alert_at = 0.0

    def kinds(self) -> tuple[Kind, ...]:
        return self.options.records or ("alert",)

    def check(self, check: Check) -> None:
        self.options.check_tls(check)
        # One node has only a few alerts at a time, but a whole cluster can have any number.
        self._least_gap = _SLACK_GAP_SECONDS if check.is_server else 0.0

    async def probe(self, host: str) -> str:
        try:
            return await self._poster.probe()
        finally:
            await self.close()

    async def write(self, records: list[Record]) -> None:
        for record in records:
            if record.kind == "alert" and self._least_gap:
                await anyio.sleep_until(self._next_alert_at)
            try:
                await self._poster.post(self._encode(record))
            finally:
                self._next_alert_at = anyio.current_time() + self._least_gap

    async def ping(self) -> None:
        await self._poster.ping()

    async def close(self) -> None:
        await self._poster.close()


def _with_confirmation(url: str) -> str:
    """Add `wait=true` to a Discord URL. Without that, Discord answers 204 even for a message that
    it fails to save.
    """
    parts = urlsplit(url)
    if "wait" in parse_qs(parts.query):
        return url
    return parts._replace(query=f"{parts.query}&wait=true".removeprefix("&")).geturl()
