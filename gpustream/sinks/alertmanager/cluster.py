"""Posts to every member of an Alertmanager cluster.

Alertmanager expects that of its clients. The members agree among themselves to notify only once.
"""

import logging
import math
import time
from collections.abc import Awaitable, Callable
from email.utils import parsedate_to_datetime
from functools import partial
from typing import NamedTuple

import anyio
import msgspec

from gpustream.errors import GpustreamError
from gpustream.node import now_us
from gpustream.records import Record, is_firing
from gpustream.sinks.alertmanager.options import AlertmanagerOptions
from gpustream.sinks.alertmanager.updates import (
    CLOCK_TOLERANCE_SECONDS,
    ENDED,
    Labels,
    Update,
    labels_of,
)
from gpustream.sinks.base import Rejected, Retry, Unavailable
from gpustream.sinks.http import Poster
from gpustream.throttle import Throttle
from gpustream.units import format_duration

logger = logging.getLogger(__name__)

_MOST_RESEND_FACTOR = 4

# A post that timed out can still reach the server after a resolution, and undo it. So resolutions
# are repeated for this long.
_REPEAT_SECONDS = 300.0
_MOST_REPEATED = 10_000


class _RepeatedResolution(NamedTuple):
    """This is a resolution that is sent again with each resend, for a while."""

    resolution: Update
    until: float
    """The resolution is included in every resend until one succeeds after this monotonic time."""


class ClusterMember:
    """This holds what is known about one server. The sink and its resender share it."""

    def __init__(self) -> None:
        self.clock_offset = 0.0
        """The server's clock is this many seconds ahead of this node's."""
        self.repeats: dict[Labels, _RepeatedResolution] = {}
        self.is_logged_away = False
        self.log = Throttle()

    def note_written(self, updates: list[Update]) -> None:
        """Schedule the repeats of each resolution, and cancel those of an alert that fires
        again."""
        for update in updates:
            self.repeats.pop(labels := labels_of(update.record), None)
            if not is_firing(update.record):
                until = max(update.ends, time.monotonic()) + _REPEAT_SECONDS
                self.repeats[labels] = _RepeatedResolution(update, until)
        while len(self.repeats) > _MOST_REPEATED:
            del self.repeats[next(iter(self.repeats))]


class _MemberConnection:
    """This posts updates to one member of the cluster."""

    def __init__(self, url: str, member: ClusterMember, options: AlertmanagerOptions) -> None:
        self.url, self.member = url, member
        self.poster = Poster(f"{url}/api/v2/alerts", options)

    async def post(self, updates: list[Update]) -> None:
        """Post the updates, and post them again if the answer shows that the clocks differ."""
        member = self.member
        for _ in range(2):
            server_now = time.time() + member.clock_offset
            body = msgspec.json.encode([update.encode(server_now) for update in updates])
            answer = await self.poster.post(body)
            try:  # The header is rounded down to a second, so half a second is added.
                offset = parsedate_to_datetime(answer.headers["Date"]).timestamp() + 0.5
            except (KeyError, ValueError):
                return
            offset -= time.time()
            if abs(offset - member.clock_offset) <= CLOCK_TOLERANCE_SECONDS:
                return
            member.clock_offset = offset

    async def write(self, updates: list[Update]) -> None:
        """Post a batch of updates from the sink's queue."""
        # An update that ends in the future cannot shorten an alert that the server holds. So an
        # alert that is to linger is ended first, and the server then ends it on time by itself.
        # The two are separate requests, or the server could take them for one version of it.
        lingering = [
            update for update in updates if update.ends != ENDED and not is_firing(update.record)
        ]
        if lingering:
            await self.post([_zero_length_resolution(update) for update in lingering])
        await self.post(updates)

    async def resend(self, firing: dict[Labels, Update]) -> None:
        """Post the firing alerts, and the resolutions that are still being repeated."""
        member, now = self.member, time.monotonic()
        resolutions = {labels: repeat.resolution for labels, repeat in member.repeats.items()}
        updates = list((resolutions | firing).values())
        try:
            await self.post(updates)
        except (Retry, Rejected) as error:
            if isinstance(error, Unavailable) or not updates:
                raise
            await self.post([])
            if not await self._post_in_halves(updates):
                raise
        member.repeats = {
            key: repeat for key, repeat in member.repeats.items() if repeat.until > now
        }

    async def _post_in_halves(self, updates: list[Update]) -> bool:
        """Post the updates in ever smaller groups, and return whether the server accepted any.

        Otherwise one alert that the server always fails would let all the others expire.
        """
        middle, took_any = len(updates) // 2, False
        if not middle:
            return False
        for half in (updates[:middle], updates[middle:]):
            try:
                await self.post(half)
            except Unavailable:
                raise
            except (Retry, Rejected):
                took_any |= await self._post_in_halves(half)
            else:
                took_any = True
        return took_any


class AlertmanagerCluster:
    """This posts to all the members at once, and succeeds if any of them accepts the post."""

    def __init__(self, options: AlertmanagerOptions, members: dict[str, ClusterMember]) -> None:
        self._name = options.name
        self._connections = [
            _MemberConnection(url, member, options) for url, member in members.items()
        ]
        # With this share, a resend and a write fit in the sink's deadline even if a member hangs.
        self._seconds = (options.timeout or 10) * 0.45
        self._resend_factor = 1

    async def write(self, updates: list[Update]) -> None:
        """Return once any member has taken the updates. The others get them with a resend."""
        await self._call_each_member(partial(_MemberConnection.write, updates=updates), math.inf)
        for connection in self._connections:
            connection.member.note_written(updates)

    async def resend(self, firing: dict[Labels, Update]) -> None:
        """Send the firing alerts to every member. Raise only if none accepts them."""
        seconds = self._seconds * self._resend_factor
        began = anyio.current_time()
        try:
            await self._call_each_member(partial(_MemberConnection.resend, firing=firing), seconds)
        finally:
            # A server that is slow gets longer next time, as it does for a write.
            took = anyio.current_time() - began
            is_longer = took >= seconds and self._resend_factor < _MOST_RESEND_FACTOR
            if took >= seconds or took < self._seconds / 2:
                self._resend_factor = 2 * self._resend_factor if is_longer else 1

    async def probe(self) -> None:
        """Post an empty list to each member, and raise if any of them fails."""
        for connection in self._connections:
            await connection.post([])

    async def close(self) -> None:
        """Close the connection to each member."""
        for connection in self._connections:
            await connection.poster.close()

    async def _call_each_member(
        self, call: Callable[[_MemberConnection], Awaitable[None]], seconds: float
    ) -> None:
        """Run `call` for all the members concurrently, and raise if it fails for every one.

        The first member to answer has `seconds` to do so. From then on, the others are held to the
        usual deadline.
        """
        errors: dict[_MemberConnection, GpustreamError] = {}
        began = anyio.current_time()
        timers = {
            connection: anyio.CancelScope(deadline=began + seconds)
            for connection in self._connections
        }

        async def attempt(connection: _MemberConnection) -> None:
            try:
                with timers[connection]:
                    await call(connection)
            except (Retry, Rejected) as error:
                errors[connection] = error
                return
            if timers[connection].cancelled_caught:
                waited = format_duration(round(anyio.current_time() - began, 1))
                errors[connection] = Retry(f"no answer within {waited}")
            else:
                for timer in timers.values():
                    timer.deadline = min(timer.deadline, began + self._seconds)

        async with anyio.create_task_group() as tasks:
            for connection in self._connections:
                tasks.start_soon(attempt, connection)
        if len(errors) == len(self._connections):
            raise _as_one_error(list(errors.values()))
        for connection in self._connections:
            self._log_state(connection, errors.get(connection))

    def _log_state(self, connection: _MemberConnection, error: GpustreamError | None) -> None:
        """Log that a member has failed while another works, or that it has come back."""
        member, url = connection.member, connection.url
        if error and member.log.allows():
            member.is_logged_away = True
            logger.warning(
                "%s: one member of the cluster is away, and another takes the alerts: %s: %s",
                self._name,
                url,
                error,
            )
        elif not error and member.is_logged_away:
            member.is_logged_away = False
            member.log.note_recovery(60)
            logger.info("%s: %s answers again", self._name, url)


def _zero_length_resolution(update: Update) -> Update:
    """Return a resolution that began and ended just now.

    An old start would make Alertmanager skip `group_wait` and flush the group while it holds only
    this resolution. The alert that follows would then wait for a whole `group_interval`.
    """
    values = {name: value for name, value in update.record.values.items() if name != "since_us"}
    return Update(Record("alert", now_us(), update.record.tags, values), ENDED)


def _as_one_error(errors: list[GpustreamError]) -> GpustreamError:
    """Return the members' error if all have the same type, and otherwise a plain Retry."""
    if len({type(error) for error in errors}) == 1:
        return errors[0]
    return Retry("; ".join(map(str, errors)))
