"""Builds the server's parts from its database, and runs their tasks."""

import contextlib
import gc
import math
import os
import sqlite3
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import anyio
import anyio.to_thread
import msgspec

from gpustream.formats.jsonl import BadRecord
from gpustream.net import server as tcp
from gpustream.node import now_us
from gpustream.records import Value
from gpustream.server.cluster import DIRECT, Cluster, SavedCluster
from gpustream.server.housekeeping import keep_house
from gpustream.server.kafka_reader import TopicReader
from gpustream.server.link import PipelineLink
from gpustream.server.liveness import Liveness
from gpustream.server.operations import ClusterOperations
from gpustream.server.outbox import Outbox
from gpustream.server.outlets import Outlets
from gpustream.server.reports import Reports
from gpustream.server.store import inventory, sending
from gpustream.server.store.database import Database
from gpustream.server.store.sending import Outgoing, SavedOutlet
from gpustream.server.web.site import Site
from gpustream.sources.server import ServerOptions

_TICK_SECONDS = 0.25
_TICKS_A_REVIEW, _TICKS_A_SAVE = 2, 20


class _Saved(NamedTuple):
    """This is all that a start reads from the database."""

    cluster: SavedCluster
    outlets: dict[str, SavedOutlet]
    outbox: list[Outgoing]
    created_us: int | None
    session_key: bytes | None

    @classmethod
    def load(cls, db: sqlite3.Connection) -> "_Saved":
        created = inventory.setting(db, "created_us")
        return cls(
            SavedCluster.load(db),
            sending.outlets(db),
            sending.outbox(db),
            int(created) if created else None,
            inventory.setting(db, "session_key"),
        )


class ClusterServer:
    """This is the running server. Call `open`, then `serve`, and in the end `close`."""

    def __init__(self, options: ServerOptions, link: PipelineLink) -> None:
        self._options, self._link = options, link
        self._open = contextlib.ExitStack()

    async def open(self, folder: Path | None) -> None:
        """Take the port, and load the database. Raise GpustreamError if either fails."""
        options = self._options
        with contextlib.ExitStack() as stack:
            self._listener = stack.enter_context(tcp.bind(options.listen))
            if options.demo or not folder:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpustream")))
            self._db = db = Database(folder)
            stack.callback(db.close)
            self._build(saved := await anyio.to_thread.run_sync(self._load))
            if options.demo:
                from gpustream.server.demo.run import Demo

                self._demo = Demo(self._cluster, db)
                await self._demo.make_history()
            self._outlets.connect(saved.outlets)
            self._open = stack.pop_all()
        gc.freeze()  # What was loaded lasts, so the collector need not scan it again and again.
        # A page makes a few objects for each GPU, which would otherwise set off full collections.
        gc.set_threshold(50_000)

    async def serve(self) -> None:
        """Serve until cancelled."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._db.keep_committing, self._note_commit)
            tasks.start_soon(self._outbox.run)
            tasks.start_soon(self._tick)
            tasks.start_soon(keep_house, self._cluster, self._db, self._listened_for)
            for reader in self._readers:
                tasks.start_soon(reader.run)
            if self._options.demo:
                tasks.start_soon(self._demo.run)
            tasks.start_soon(self._site.run, self._listener)

    def reconfigure(self) -> None:
        """Follow the sinks of the pipeline that a reload has just put in place."""
        self._outlets.connect()

    def blind_spot(self) -> str | None:
        return "; ".join(self._blind_spots()) or None

    def outage(self) -> str | None:
        outages = [reader.outage() for reader in self._readers]
        return next(filter(None, [*outages, self._cluster.hosts.refusal()]), None)

    def figures(self) -> dict[str, Value]:
        readers = self._readers
        figures: dict[str, Value] = {
            "records_in": self._operations.records_posted + sum(r.records_read for r in readers),
            "records_skipped": sum(reader.records_skipped for reader in readers),
        }
        return figures | {"lag_records": sum(r.lag() for r in readers)} if readers else figures

    async def close(self) -> None:
        self._cluster.hosts.save_last_seen()
        for reader in self._readers:
            reader.save_positions()
        await self._db.commit()
        self._open.close()

    def _load(self) -> _Saved:
        self._db.open()
        try:
            return self._db.read_now(_Saved.load)
        except (sqlite3.Error, msgspec.MsgspecError, BadRecord) as error:
            raise self._db.refusal(error) from None

    def _build(self, saved: _Saved) -> None:
        options, db, link = self._options, self._db, self._link
        created_us, session_key = saved.created_us or now_us(), saved.session_key or os.urandom(32)
        if not saved.session_key:
            db.write(inventory.save_setting, "created_us", b"%d" % created_us)
            db.write(inventory.save_setting, "session_key", session_key)
        self._cluster = cluster = Cluster(db, options.max_hosts, saved.cluster)
        cluster.alerts.on_call_guide = link.on_call_guide
        self._outbox = Outbox(db, link, saved.outbox)
        self._outlets: Outlets = Outlets(cluster, db, link, self._outbox, created_us)
        self._liveness = Liveness(cluster, db)
        self._readers: list[TopicReader] = []
        if kafka := options.kafka:
            for topic in dict.fromkeys(kafka.topic):
                self._readers.append(
                    TopicReader(kafka, topic, cluster, db, self._liveness.channels)
                )
        self._operations = ClusterOperations(cluster, db, self._outlets)
        reports = Reports(cluster, db, link, self._blind_spots)
        self._site = Site(options, self._operations, reports, session_key)

    def _blind_spots(self) -> list[str]:
        """Return the reasons why the server may not be hearing of every fault."""
        spots = [self._db.problem, *(reader.blind_spot() for reader in self._readers)]
        return [spot for spot in (*spots, self._cluster.hosts.refusal()) if spot]

    def _listened_for(self) -> float:
        """Return the seconds for which every channel has been read without an outage."""
        channels = self._liveness.channels.values()
        return min((channel.until - channel.since for channel in channels), default=-math.inf)

    def _note_commit(self) -> None:
        self._cluster.alerts.note_commit()
        self._outbox.note_commit()
        self._cluster.changes.note_commit()

    async def _tick(self) -> None:
        cluster, ticks = self._cluster, 0
        while True:
            now, ticks = time.monotonic(), ticks + 1
            self._link.report_storage(problem := self._db.problem)
            if not problem:  # Otherwise the agents are being turned away.
                self._liveness.channels[DIRECT].note_answer(now, is_at_end=True)
            if ticks % _TICKS_A_SAVE == 0:
                cluster.hosts.save_last_seen()
            if ticks % _TICKS_A_REVIEW == 0:
                self._liveness.review(now)
                self._list_own_alerts()
            # In a backlog, an alert's end or its silence may be only a few messages further on.
            if not any(reader.is_catching_up() for reader in self._readers):
                for silence in cluster.silences.expired(now_us()):
                    cluster.end_silence(silence.node, silence.id)
                if cluster.have_silences_changed:
                    cluster.have_silences_changed = False
                    self._link.silence_own_alerts(cluster.silences.of_node(""))
                    self._outlets.offer_all()
                if ticks % _TICKS_A_REVIEW == 0:
                    cluster.jobs.review(now)
                self._outlets.send_due(now, self._options.group_wait)
            await anyio.sleep(_TICK_SECONDS)

    def _list_own_alerts(self) -> None:
        """Show the pipeline's alerts about itself among the cluster's, and in its history."""
        cluster, link = self._cluster, self._link
        own = {str(alert.values["alert_id"]): alert for alert in link.own_alerts()}
        if not own and link.host not in cluster.hosts.by_name:
            return
        host = cluster.hosts.admit(link.host, is_node=False, is_own=True)
        for alert_id, firing in list(host.alerts.items()):
            if alert_id not in own and self._outlets.is_servers_own(firing):
                if ending := link.resolution_of(firing.alert):
                    cluster.alerts.end(firing, ending)
                else:
                    cluster.alerts.conclude(firing, "lost", "the server no longer lists it")
        for alert in own.values():
            with contextlib.suppress(BadRecord):
                cluster.alerts.confirm(host, alert)
