"""Posts the points of each batch by the rules of Prometheus's remote write 1.0.

The protocol asks for a retry after 5xx and 429, and forbids one after any other 4xx, because the
receiver may have stored a part of the request. So a refused request is not halved, and its records
go to the dead letters.

Making points changes what is remembered of each host, and cannot be repeated. So the points of a
write that failed are kept, and its records are recognised when the pipeline offers them again.

Prometheus drops a whole request for one point that is too old, or that it has had already, as after
a crash. Until a poll is accepted, each request therefore holds only one. If a request of several is
refused for one of those two reasons, its polls are sent one by one, so that only the bad are lost.
"""

import contextlib
import re
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Annotated

from gpustream.component import Check
from gpustream.errors import GpustreamError
from gpustream.formats.prometheus.dialect import Dialect
from gpustream.formats.prometheus.native import Native
from gpustream.net.http import with_default_path
from gpustream.node import now_us
from gpustream.records import KINDS, Kind, Record
from gpustream.sinks.base import PartlyRejected, Sink, Unavailable
from gpustream.sinks.dialects import DialectOptions, choose_dialect, has_rules
from gpustream.sinks.http import Poster, PostOptions, is_about_set_up
from gpustream.sinks.remote_write import wire
from gpustream.sinks.remote_write.host_series import HostSeries
from gpustream.sinks.remote_write.wire import Point

_POINTS_IN_A_REQUEST, _MOST_AT_ONCE = 10_000, 2000
_ALREADY_STORED = re.compile(r"out.of.order|duplicate sample")
_TOO_OLD = re.compile(r"out of bounds|too old")
# A device's series are ended at a stop only if no older sample can still be waiting in the queue.
_CAUGHT_UP_US = 60_000_000
_FORGET_HOST_US = 3_600_000_000


def _url(text: str) -> str:
    return with_default_path(text, "http://prometheus:9090/api/v1/write")


def _label_name(name: str) -> str:
    if not re.fullmatch(r"(?!__)[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("a label's name has letters, digits and _, and begins with a letter")
    return name


class RemoteWriteOptions(DialectOptions, PostOptions):
    """These are the options of the `remote_write` sink."""

    url: Annotated[str, _url]
    """Where to post. If it has no path, `/api/v1/write` is added."""
    labels: dict[Annotated[str, _label_name], str] = field(default_factory=dict)
    """Labels to add to each series that lacks them. Unless they are named here, `job` is
    `gpustream` and `instance` is the host, in place of those that a scrape would add."""

    def __post_init__(self) -> None:
        self.check_against([self.url])
        self.check_dialect()


@dataclass
class _PendingPoints:
    """These are the points of one poll or one other record, with the records that made them."""

    points: list[Point]
    records: list[Hashable]
    may_be_stored: bool
    """This is true if an earlier attempt may have reached the receiver."""
    has_samples: bool
    goes_alone: bool = False


class RemoteWrite(Sink):
    """This sink pushes a point for each series after each poll, and marks the series that end."""

    options: RemoteWriteOptions
    keeps_strict_order = True
    most_at_once = _MOST_AT_ONCE
    ping_interval = 60.0

    def __init__(self, options: RemoteWriteOptions) -> None:
        super().__init__(options)
        self._poster = Poster(options.url, options, protocol_headers=wire.HEADERS)
        self._make_dialect: Callable[[], Dialect] = Native
        self._has_rules = self._is_partitioned = self._expects_heartbeats = False
        self._earliest_us = 0
        self._hosts: dict[str, HostSeries] = {}
        self._heard_us: dict[str, int] = {}
        self._stopped_us: dict[str, int] = {}
        self._unsent: deque[_PendingPoints] = deque()
        self._refusal_by_record: dict[Hashable, str] = {}
        """These records have been made into points, and the pipeline has yet to hear the result.
        Each has the reason for which it was refused, if it was."""
        self._may_combine_polls = False
        self._created_us = self._tidied_us = now_us()

    def kinds(self) -> tuple[Kind, ...]:
        # Heartbeats keep the alerts' series alive when no samples come.
        return self.options.records or KINDS

    def check(self, check: Check) -> None:
        self.options.check_tls(check)
        if check.is_server:
            check.error(
                "the server passes on no heartbeats, without which an alert's series would vanish "
                "while it fires; give this sink to the agents, or scrape a `prometheus` sink here",
                "type",
            )
        # Another copy may have sent a partition's last records before it was handed over.
        self._is_partitioned = check.is_partitioned
        self._earliest_us = 0 if check.is_recorded or check.is_partitioned else self._created_us
        self._expects_heartbeats = "heartbeat" in self.kinds() and not check.is_recorded
        self._make_dialect, self._has_rules = choose_dialect(self.options, check), has_rules(check)

    async def probe(self, host: str) -> str:
        try:
            if why := await self._post([]):
                raise Unavailable(why)
        finally:
            await self.close()
        return "it takes an empty request"

    async def write(self, records: list[Record]) -> None:
        # Nothing new is taken on while the receiver is away, so the queue's own limit holds.
        await self._send_all()
        keys = list(map(_key, records))
        self._convert(
            [
                each
                for each, key in zip(records, keys, strict=True)
                if key not in self._refusal_by_record
            ]
        )
        await self._send_all()
        reasons = [self._refusal_by_record.pop(key, "") for key in keys]
        # The queue may have dropped some of the rest, which will then never be offered again.
        for key in list(self._refusal_by_record)[:-_MOST_AT_ONCE]:
            del self._refusal_by_record[key]
        if why := next(filter(None, reasons), None):
            raise PartlyRejected(why, [at for at, reason in enumerate(reasons) if reason])

    async def ping(self) -> None:
        await self._poster.ping()

    async def close(self) -> None:
        try:
            # This is the last call at the agent's stop, which its last heartbeat has announced.
            if not self._unsent and (markers := self._end_stopped_hosts(now_us())):
                with contextlib.suppress(GpustreamError):
                    await self._post(markers)
        finally:
            await self._poster.close()

    def _convert(self, records: list[Record]) -> None:
        """Make the records into points, at the end of `_unsent`."""
        polls: dict[str, list[Record]] = {}
        now = now_us()
        for record in records:
            host = self._host(name := record.tags["host"])
            self._heard_us[name] = now
            if host.begins_next_poll(record):
                self._add_pending(host.end_poll(), polls.pop(name))
            points = host.add(record)
            if record.kind == "sample":
                polls.setdefault(name, []).append(record)
            else:
                self._add_pending(points, [record])
            if record.kind == "heartbeat" and record.tags["entity"] == "node":
                self._stopped_us.pop(name, None)
                if record.values.get("status") == "stopped":
                    self._stopped_us[name] = record.time_us
        for name, samples in polls.items():
            self._add_pending(self._hosts[name].end_poll(), samples)
        if now - self._tidied_us > _CAUGHT_UP_US:
            self._tidied_us = now
            self._add_pending(self._end_stopped_hosts(now - _CAUGHT_UP_US), [])
            for name in [name for name, at in self._heard_us.items() if now - at > _FORGET_HOST_US]:
                self._forget(name)

    def _host(self, name: str) -> HostSeries:
        if name not in self._hosts:
            labels = {"job": "gpustream", "instance": name} | self.options.labels
            self._hosts[name] = HostSeries(
                self._make_dialect(),
                labels,
                self._has_rules,
                self._earliest_us,
                self._expects_heartbeats,
            )
        return self._hosts[name]

    def _add_pending(self, points: list[Point], records: list[Record]) -> None:
        keys = list(map(_key, records))
        self._refusal_by_record |= dict.fromkeys(keys, "")
        if points:
            is_from_before = all(record.time_us < self._created_us for record in records)
            has_samples = any(record.kind == "sample" for record in records)
            may_be_stored = is_from_before or self._is_partitioned
            self._unsent.append(_PendingPoints(points, keys, may_be_stored, has_samples))

    def _end_stopped_hosts(self, heard_before_us: int) -> list[Point]:
        """Forget the hosts whose agents have stopped, and return their stale markers."""
        markers = []
        for name, stopped_us in list(self._stopped_us.items()):
            if self._heard_us[name] > heard_before_us:
                continue
            markers += (host := self._hosts[name]).end_alerts(stopped_us)
            if stopped_us - host.time_us < _CAUGHT_UP_US:
                markers += host.end_devices(stopped_us)
                self._forget(name)
        return markers

    def _forget(self, name: str) -> None:
        del self._hosts[name], self._heard_us[name]
        self._stopped_us.pop(name, None)

    async def _send_all(self) -> None:
        while self._unsent:
            await self._send_next()

    async def _send_next(self) -> None:
        """Post the oldest points, and drop them unless they must be sent again."""
        parts, points = list[_PendingPoints](), list[Point]()
        for part in self._unsent:
            is_alone = (
                not self._may_combine_polls or part.goes_alone or (parts and parts[0].goes_alone)
            )
            if parts and (is_alone or len(points) >= _POINTS_IN_A_REQUEST):
                break
            parts.append(part)
            points += part.points
        try:
            why = await self._post(points)
        except BaseException:
            self._may_combine_polls = False
            for part in parts:
                part.may_be_stored = True
            raise
        if why or any(part.has_samples for part in parts):
            self._may_combine_polls = not why
        is_repeat = (
            why and any(part.may_be_stored for part in parts) and _ALREADY_STORED.search(why)
        )
        if why and len(parts) > 1 and (is_repeat or _TOO_OLD.search(why)):
            for part in parts:
                part.goes_alone = True
            return
        for _ in parts:
            records = self._unsent.popleft().records
            if why and not is_repeat:
                self._refusal_by_record |= dict.fromkeys(records, why)

    async def _post(self, points: list[Point]) -> str | None:
        """Post one request. Return why it was refused for good, if it was."""
        answer = await self._poster.send(wire.encode_request(points))
        if 200 <= answer.status < 300:
            return None
        message = self._poster.explain(answer)
        if answer.status >= 500 or answer.status in (408, 429) or is_about_set_up(answer):
            raise Unavailable(message, answer.retry_after())
        return message


def _key(record: Record) -> Hashable:
    """Return what tells a record from every other, even after it was read back from the spool."""
    return record.kind, record.time_us, tuple(record.tags.items()), tuple(record.values)
