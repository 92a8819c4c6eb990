"""The `webhook` sink: one POST a record."""

from typing import Annotated, Literal

from gpustream.clients import redaction
from gpustream.clients.http import split_url
from gpustream.component import Check
from gpustream.formats import jsonl, slack
from gpustream.options import Secret
from gpustream.records import Kind, Record
from gpustream.sinks.base import Sink
from gpustream.sinks.http import Poster, PostOptions


def _url(url: Secret) -> Secret:
    split_url(text := url.reveal().strip(), "https://hooks.example.com/gpus")
    return Secret(text)


class WebhookOptions(PostOptions):
    # A chat service's URL is its password.
    url: Annotated[Secret, _url]
    """Where to post. Logs show only its server. Redirects are not followed."""
    format: Literal["json", "slack"] = "json"
    """`json` is the record; `slack` is a `text` for Slack and its likes, in which no markup or
    mention acts."""

    def __post_init__(self) -> None:
        self.check_against([self.url.reveal()])

    def secrets(self) -> list[str]:
        return super().secrets() + redaction.secrets_of_url(self.url.reveal())


class Webhook(Sink):
    options: WebhookOptions
    most_at_once = 1

    def __init__(self, options: WebhookOptions) -> None:
        super().__init__(options)
        self._poster = Poster(options.url.reveal(), options)
        self._encode = slack.encode if options.format == "slack" else jsonl.encode

    def kinds(self) -> tuple[Kind, ...]:
        return self.options.records or ("alert",)

    def check(self, check: Check) -> None:
        self.options.check_tls(check)

    async def probe(self, host: str) -> str:
        try:
            return await self._poster.probe()
        finally:
            await self.close()

    async def write(self, records: list[Record]) -> None:
        for record in records:
            await self._poster.post(self._encode(record))

    async def close(self) -> None:
        await self._poster.close()
