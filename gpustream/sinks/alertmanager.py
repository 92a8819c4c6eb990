"""The `alertmanager` sink. Changes go through the queue, and what is firing is resent besides."""

import contextlib
import time
from datetime import UTC, datetime
from typing import Annotated, Any

import anyio
import msgspec

from gpustream.clients.http import server_url
from gpustream.component import Check
from gpustream.errors import GpustreamError
from gpustream.formats.prometheus.text import safe_name
from gpustream.options import Duration, OptionError, Span, between, not_empty
from gpustream.records import Kind, Record
from gpustream.sinks.base import Rejected, Retry, Sink, View, ViewOptions
from gpustream.sinks.current import CurrentState
from gpustream.sinks.http import Poster, PostOptions
from gpustream.units import format_duration

# For a member of a cluster that was away when a resolution was posted.
_RESOLVED_SECONDS = 300.0
_MOST_RESOLVED = 10_000

_Labels = tuple[tuple[str, str], ...]


def _url(text: str) -> str:
    return server_url(text, "http://alertmanager:9093", r"api/v\d(/alerts)?")


class AlertmanagerOptions(PostOptions):
    url: Annotated[tuple[Annotated[str, _url], ...], not_empty]
    """The server, or every member of a cluster. A write counts once one has taken it."""
    resend_interval: Annotated[Duration, between(0.1, 3600, format_duration)] = 30.0
    """How often what is firing is sent again, since Alertmanager forgets at a restart."""
    expire_after: Span = 3600.0
    """Alertmanager ends an alert this long after it last heard of it, as when the node has died. At
    least twice `resend_interval`."""
    linger: Span = 360.0
    """An alert that began and ended during an outage is sent as firing for this long, or nobody
    would be told. Keep it above the route's `group_wait` and `group_interval`."""

    def __post_init__(self) -> None:
        self.check_against(self.url)
        if self.records not in (None, ("alert",)):
            raise OptionError("Alertmanager takes only alerts", "records")
        if self.expire_after < 2 * self.resend_interval:
            raise OptionError("must be at least twice `resend_interval`", "expire_after")


class _Cluster:
    """Every member is told, and they notify once among them."""

    def __init__(self, options: AlertmanagerOptions) -> None:
        self._posters = [Poster(f"{url}/api/v2/alerts", options) for url in options.url]
        # The sink's deadline has room for a resend and a write, though one member is silent.
        self._seconds = (options.timeout or 10) * 0.45

    async def post(self, alerts: list[dict[str, Any]]) -> None:
        errors: list[GpustreamError] = []

        async def post_to(poster: Poster) -> None:
            try:
                with anyio.fail_after(self._seconds):
                    await poster.post(msgspec.json.encode(alerts))
            except TimeoutError:
                errors.append(Retry(f"no answer within {format_duration(self._seconds)}"))
            except (Retry, Rejected) as error:
                errors.append(error)

        async with anyio.create_task_group() as tasks:
            for poster in self._posters:
                tasks.start_soon(post_to, poster)
        if len(errors) == len(self._posters):
            raise next((error for error in errors if isinstance(error, Retry)), errors[0])

    async def probe(self) -> None:
        for poster in self._posters:
            await poster.post(b"[]")

    async def close(self) -> None:
        for poster in self._posters:
            await poster.close()


class Alertmanager(Sink):
    options: AlertmanagerOptions

    def __init__(self, options: AlertmanagerOptions) -> None:
        super().__init__(options)
        self._cluster = _Cluster(options)
        self._resender = _Resender(options)

    def kinds(self) -> tuple[Kind, ...]:
        return ("alert",)

    def view(self) -> View:
        return self._resender

    def check(self, check: Check) -> None:
        self.options.check_tls(check)

    async def probe(self, host: str) -> str:
        try:
            await self._cluster.probe()
        finally:
            await self.close()
        return "it takes an empty list of alerts"

    async def write(self, records: list[Record]) -> None:
        now, alerts, untold = time.time(), {}, set()
        resolved = self._resender.resolved
        for record in records:
            labels = _labels(record)
            resolved.pop(labels, None)
            if record.values.get("state") == "firing":
                untold.add(labels)
                alerts[labels] = _alert(record, now + self.options.expire_after)
            elif labels in untold:
                # Alertmanager tells nobody of an alert that has ended when it first hears of it.
                alerts[labels] = _alert(record, now + self.options.linger)
            else:
                alerts[labels] = _alert(record, min(record.time_us / 1e6, now))
                if len(resolved) < _MOST_RESOLVED:
                    resolved[labels] = time.monotonic(), alerts[labels]
        async with self._resender.turn:
            await self._cluster.post(list(alerts.values()))

    async def close(self) -> None:
        await self._cluster.close()


class _Resender(View):
    """Alertmanager forgets at a restart, and ends an alert that it is not reminded of."""

    def __init__(self, options: AlertmanagerOptions) -> None:
        super().__init__(ViewOptions(name=options.name))
        self.resolved: dict[_Labels, tuple[float, dict[str, Any]]] = {}
        self.turn = anyio.Lock()
        """A resend that overtook a resolution would undo it."""
        self._settings = options

    async def serve(self, current: CurrentState) -> None:
        cluster, settings = _Cluster(self._settings), self._settings
        try:
            while True:
                async with self.turn:
                    if alerts := self._due(current):
                        with contextlib.suppress(Rejected):  # the queue has counted those
                            await cluster.post(alerts)
                await anyio.sleep(settings.resend_interval)
        finally:
            with anyio.CancelScope(shield=True):
                await cluster.close()

    def _due(self, current: CurrentState) -> list[dict[str, Any]]:
        oldest, ends = (
            time.monotonic() - _RESOLVED_SECONDS,
            time.time() + self._settings.expire_after,
        )
        self.resolved = {key: entry for key, entry in self.resolved.items() if entry[0] > oldest}
        alerts = {labels: alert for labels, (_, alert) in self.resolved.items()}
        alerts |= {_labels(record): _alert(record, ends) for record in current.alerts()}
        return list(alerts.values())


def _labels(record: Record) -> _Labels:
    """They are the alert's identity there, so nothing that changes is among them."""
    labels = {safe_name(tag): text for tag, text in record.tags.items() if text}
    return tuple(sorted((labels | {"alertname": record.tags.get("rule", "gpustream")}).items()))


def _alert(record: Record, ends: float) -> dict[str, Any]:
    values = dict(record.values)
    since = values.pop("since_us", None)
    starts = min((since if isinstance(since, int) else record.time_us) / 1e6, time.time(), ends)
    values["summary"] = values.pop("message", "")
    if values.pop("state", None) == "resolved":
        values["resolved_at"] = _moment(record.time_us / 1e6)
    return {
        "labels": dict(_labels(record)),
        "annotations": {safe_name(name): str(value) for name, value in values.items()},
        "startsAt": _moment(starts),
        "endsAt": _moment(ends),
    }


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(max(seconds, 0), UTC).isoformat(timespec="milliseconds")
