"""Makes the changes that agents, commands and pages ask of the server.

Each method returns once its change is on disk. One that cannot do what was asked raises
GpustreamError, with a message for the user.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import anyio.lowlevel

from gpustream import hostlist
from gpustream.alerts.selection import select_hosts
from gpustream.alerts.silences import LONGEST_TEXT, Silence, SilenceRequest
from gpustream.errors import GpustreamError
from gpustream.formats.jsonl import BadRecord, UnknownKind
from gpustream.node import now_us
from gpustream.records import Record, origin_of
from gpustream.server import intake
from gpustream.server.cluster import Cluster
from gpustream.server.hosts import ORIGIN, Acknowledgement, Firing, Host, is_host_silent
from gpustream.server.outlets import Outlets
from gpustream.server.store.database import Database
from gpustream.throttle import Throttle
from gpustream.wording import shorten

logger = logging.getLogger(__name__)

MOST_SILENCES = 500
_SHORTEST_ID_PREFIX = 4
_RECORDS_BETWEEN_PAUSES = 100


class Receipt(NamedTuple):
    """This says what became of the records that an agent has posted."""

    accepted: int
    rejected: list[int]
    """These are the positions of the records that will never be taken."""
    reason: str
    """This says what is wrong with the first of those."""


class ClearResult(NamedTuple):
    """This says what `clear` did with one alert."""

    alert: Record
    """This is the alert's resolution, or its firing record if clearing it was refused."""
    refused: str | None


class ClusterOperations:
    """This is the only way by which the web server changes the cluster."""

    def __init__(self, cluster: Cluster, db: Database, outlets: Outlets) -> None:
        self.records_posted = 0
        self._cluster, self._db, self._outlets = cluster, db, outlets
        self._rejection_log = Throttle()

    async def take(self, lines: list[bytes], sender: str) -> Receipt:
        """Take in an agent's records, one to a line. `sender` names the agent in the log."""
        self._require_storage()
        rejected, reason, must_be_on_disk = [], "", False
        for position, line in enumerate(lines):
            try:
                changes = self._db.requested
                self._cluster.take(record := intake.decode(line))
                # A repeat changes nothing, but its first copy may still be waiting for the disk.
                must_be_on_disk |= isinstance(record, Record) or self._db.requested != changes
            except UnknownKind:
                pass
            except BadRecord as error:
                rejected.append(position)
                reason = reason or shorten(str(error), 300)
            if (position + 1) % _RECORDS_BETWEEN_PAUSES == 0:
                await anyio.lowlevel.checkpoint()
        if rejected and self._rejection_log.allows():
            logger.warning("a record from %s is refused: %s", sender, reason)
        if must_be_on_disk:
            await self._db.flush()
        self.records_posted += len(lines) - len(rejected)
        return Receipt(len(lines) - len(rejected), rejected, reason)

    def alerts_named(self, name: str) -> list[Firing]:
        """Return the firing alert whose id begins with `name`, or all those of such a page."""
        table, by_id = self._cluster.alerts.firing, defaultdict(list)
        prefix = name.lower() if len(name) >= _SHORTEST_ID_PREFIX else None
        for (_, alert_id), firing in table.items():
            if alert_id == name or (prefix and alert_id.startswith(prefix)):
                by_id[alert_id].append(firing)
        for page_id, keys in self._outlets.members_of_pages(prefix).items() if prefix else ():
            by_id[page_id] = [table[key] for key in keys if key in table]
        if name not in by_id and len(by_id) != 1:
            how_many = "more than one firing alert" if by_id else "no firing alert"
            raise GpustreamError(
                f"{how_many} has the id {shorten(name, 80)!r}; `gpustream alerts --server` lists "
                "them"
            )
        return by_id.get(name) or next(iter(by_id.values()))

    async def acknowledge(self, alerts: Collection[Firing], by: str, note: str) -> list[Record]:
        """Mark who is dealing with these alerts, and return them as they are now listed."""
        self._require_storage()
        if len(note := note.strip()) > LONGEST_TEXT:
            raise GpustreamError(f"a note can have at most {LONGEST_TEXT:,} characters")
        acknowledgement = Acknowledgement(by, note, now_us())
        for firing in alerts:
            self._cluster.alerts.acknowledge(firing, acknowledgement)
        self._cluster.changes.mark()
        await self._db.flush()
        return list(map(self._cluster.listed, alerts))

    async def clear(self, alert_ids: Collection[str], by: str) -> list[ClearResult]:
        """End these alerts, if no running agent can say whether they still hold."""
        self._require_storage()
        results, table = [], self._cluster.alerts
        for firing in [each for key, each in table.firing.items() if key[1] in alert_ids]:
            if refused := self._why_not_clearable(firing):
                results.append(ClearResult(firing.current(), refused))
            else:
                ending = table.conclude(firing, "cleared", f"cleared by {by} on the server")
                results.append(ClearResult(ending, None))
        await self._db.flush()
        return results

    async def begin_silence(self, request: SilenceRequest, by: str) -> Silence:
        """Put a silence in force, and return it."""
        self._require_storage()
        silence = request.silence(now_us(), by)
        if len(self._cluster.silences.of_node("")) >= MOST_SILENCES:
            raise GpustreamError(f"the server can have at most {MOST_SILENCES} silences; end some")
        self._cluster.begin_silence(silence)
        await self._db.flush()
        return silence

    async def end_silence(self, name: str) -> Silence:
        """End the silence whose id begins with `name`, and return it."""
        self._require_storage()
        silence = self._cluster.silences.named(name)
        # If its node comes back while the silence still lasts there, a heartbeat brings it back.
        if (host := self._cluster.hosts.by_name.get(silence.node)) and _is_running(host):
            raise GpustreamError(
                f"that silence was set on {silence.node}, and the server sends nothing to agents; "
                f"run `gpustream silence --end {silence.id}` there"
            )
        self._cluster.end_silence(silence.node, silence.id)
        await self._db.flush()
        return silence

    async def forget(self, names: Iterable[str], by: str) -> list[str]:
        """Forget retired hosts, and return their names. If any is refused, none is forgotten."""
        self._require_storage()
        hosts = self._hosts_named(list(names))
        if running := [
            host.name for host in hosts if _is_running(host) and not host.silent_alert()
        ]:
            raise GpustreamError(
                f"the agent of {shorten(hostlist.compress(running), 300)} has not stopped or "
                "fallen silent, so nothing is forgotten; stop it first"
            )
        for host in hosts:
            if _is_running(host):
                self._cluster.forget_silent_pipelines(
                    host, f"{by} has told the server to forget its pipeline"
                )
            else:
                self._cluster.forget(host, f"{by} has told the server to forget its host")
        await self._db.flush()
        return [host.name for host in hosts]

    def _hosts_named(self, names: list[str]) -> list[Host]:
        """Return the hosts that these names or lists mean. Each name in them must be known."""
        table = self._cluster.hosts.by_name
        found = {name: table[name] for name in names if name in table}
        if lists := tuple(name for name in names if name not in table):
            try:
                selection = select_hosts(lists)
            except ValueError as error:
                raise GpustreamError(f"the hosts cannot be read: {error}") from None
            found |= {name: host for name, host in table.items() if selection.includes(name)}
            if (unknown := selection.names - table.keys()) or not found:
                shown = shorten(hostlist.compress(unknown or lists), 300)
                raise GpustreamError(f"the server knows no host {shown}")
        return list(found.values())

    def _why_not_clearable(self, firing: Firing) -> str | None:
        if is_host_silent(firing.alert):
            return "it ends when heartbeats come again, or with `gpustream nodes --forget`"
        if origin_of(firing.alert) == ORIGIN:
            return "it ends by itself, once its job recovers or ends"
        host = self._cluster.hosts.by_name[firing.key[0]]
        sender = host.senders.get(origin_of(firing.alert))
        if sender and not sender.is_stopped and not sender.is_silent:
            return f"only its agent can tell if it is over; run `gpustream clear` on {host.name}"
        if self._outlets.is_servers_own(firing):
            return "it is about the server itself, and ends once its cause has gone"
        return None

    def _require_storage(self) -> None:
        if problem := self._db.problem:
            raise GpustreamError(problem)


def _is_running(host: Host) -> bool:
    return any(not agent.is_stopped and not agent.is_silent for agent in host.agents())
