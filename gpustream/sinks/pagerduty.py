"""Implements the `pagerduty` sink, which triggers and resolves alerts through Events API v2."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any

import anyio
import msgspec

from gpustream.component import Check
from gpustream.formats import advice, text
from gpustream.net.http import with_default_path
from gpustream.options import OptionError, Secret
from gpustream.records import SEVERITIES, Kind, Record, is_resolved
from gpustream.sinks.base import Rejected, Sink, Unavailable
from gpustream.sinks.http import BAD_RECORD_STATUSES, Poster, PostOptions, is_about_set_up
from gpustream.wording import printable, printable_json, shorten

_LONGEST_SUMMARY, _LONGEST_NAME, _LONGEST_DETAIL, _MOST_DETAILS = 1024, 255, 500, 200
_LAST_SECOND = 2**63 // 10**9
# PagerDuty takes about 120 events a minute for each key, and asks for a long pause after a 429.
_GAP_SECONDS, _THROTTLED_SECONDS = 0.5, 30.0


def _url(url: str) -> str:
    return with_default_path(url, "https://events.eu.pagerduty.com/v2/enqueue")


def _routing_key(key: Secret) -> Secret:
    if not re.fullmatch(r"[!-~]{1,255}", stripped := key.reveal().strip()):
        raise ValueError("expected an integration key, which is 32 letters and digits")
    return Secret(stripped)


class PagerDutyOptions(PostOptions):
    """These are the options of the `pagerduty` sink."""

    routing_key: Annotated[Secret, _routing_key]
    """The integration key of a service's Events API v2 integration."""
    url: Annotated[str, _url] = "https://events.pagerduty.com/v2/enqueue"
    """Where to post. An account in the EU needs `https://events.eu.pagerduty.com`."""

    def __post_init__(self) -> None:
        self.check_against([self.url])
        if self.records not in (None, ("alert",)):
            raise OptionError("PagerDuty takes only alerts", "records")

    def secrets(self) -> list[str]:
        return [*super().secrets(), self.routing_key.reveal()]


class PagerDuty(Sink):
    """This sink posts one event for each firing and each resolution."""

    options: PagerDutyOptions
    # A trigger that came after its own resolve would open an incident that nothing ends.
    pages = sends_message_per_alert = keeps_strict_order = True
    most_at_once = 1
    ping_interval = 60.0

    def __init__(self, options: PagerDutyOptions) -> None:
        super().__init__(options)
        self._poster = Poster(options.url, options)
        self._least_gap = self._next_event_at = 0.0

    def kinds(self) -> tuple[Kind, ...]:
        return ("alert",)

    def check(self, check: Check) -> None:
        self.options.check_tls(check)
        self._least_gap = _GAP_SECONDS if check.is_server or check.is_partitioned else 0.0

    async def probe(self, host: str) -> str:
        try:
            return await self._poster.probe()
        finally:
            await self.close()

    async def write(self, records: list[Record]) -> None:
        for alert in records:
            await anyio.sleep_until(self._next_event_at)
            self._next_event_at = anyio.current_time() + self._least_gap
            await self._post(event_for(alert) | {"routing_key": self.options.routing_key.reveal()})

    async def ping(self) -> None:
        await self._poster.ping()

    async def close(self) -> None:
        await self._poster.close()

    async def _post(self, event: dict[str, Any]) -> None:
        answer = await self._poster.send(printable_json(msgspec.json.encode(event)))
        if 200 <= answer.status < 300:
            return
        # The cause is in the answer's `errors`, and its `message` says only that there is one.
        said = " ".join(answer.body.decode(errors="replace").split())
        message = self._poster.explain(answer, said)
        if re.search(r"routing.key", said, re.IGNORECASE):
            raise Unavailable(f"{message} (check `routing_key`)")
        if answer.status in BAD_RECORD_STATUSES and not is_about_set_up(answer):
            raise Rejected(message)
        pause = answer.retry_after() or (_THROTTLED_SECONDS if answer.status == 429 else 0.0)
        raise Unavailable(message, pause)


def event_for(alert: Record) -> dict[str, Any]:
    """Return an alert's event, without the routing key. A repeat joins the alert that is open."""
    tags, values = alert.tags, alert.values
    key = str(values.get("alert_id") or "/".join([*alert.series, tags.get("rule", "")]))
    event: dict[str, Any] = {"dedup_key": key[-_LONGEST_NAME:], "event_action": "resolve"}
    if is_resolved(alert):
        return event
    summary = (
        f"{text.place(tags)}: {values.get('message') or tags.get('rule', 'an alert is firing')}"
    )
    what_to_do = advice.what_to_do(alert)
    ending = f". What to do: {_clean(what_to_do, 200)}." if what_to_do else ""
    since_us = values.get("since_us")
    seconds = (since_us if isinstance(since_us, int) else alert.time_us) / 1e6
    details = {"what_to_do": what_to_do, **tags, **values}
    payload = {
        "summary": _clean(summary, _LONGEST_SUMMARY - len(ending)) + ending,
        "source": _clean(tags["host"], _LONGEST_NAME),
        "severity": SEVERITIES[alert.rank],
        "timestamp": datetime.fromtimestamp(min(max(seconds, 0), _LAST_SECOND), UTC).isoformat(),
        "component": _clean(tags["id"], _LONGEST_NAME),
        "class": _clean(tags.get("rule", "gpustream"), _LONGEST_NAME),
        "custom_details": {
            _clean(name, 100): _clean(value, _LONGEST_DETAIL) if isinstance(value, str) else value
            for name, value in list(details.items())[:_MOST_DETAILS]
            if value != ""
        },
    }
    event |= {"event_action": "trigger", "client": "gpustream", "payload": payload}
    if (runbook := str(values.get("runbook_url"))).startswith(("https://", "http://")):
        event["links"] = [{"href": runbook, "text": "Runbook"}]
    return event


def _clean(value: str, longest: int) -> str:
    """Return a text that has no control characters, and at most this many bytes."""
    value = shorten(printable(value), longest)
    return value.encode()[:longest].decode(errors="ignore")
