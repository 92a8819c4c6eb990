"""Does the server's slow chores: it forgets old history, gone hosts and jobs that fell silent."""

import time
from collections.abc import Callable
from sqlite3 import Connection

import anyio

from gpustream.errors import GpustreamError
from gpustream.node import now_us
from gpustream.server.cluster import Cluster
from gpustream.server.store import history, inventory, jobs
from gpustream.server.store.database import Database

_DAY_US = 86_400_000_000
KEPT_US = 400 * _DAY_US
STOPPED_HOST_KEPT_US = 7 * _DAY_US
_QUIET_JOB_SECONDS = 900
_ROUND_SECONDS = 60.0
# Old rows are deleted a few at a time, so that no agent waits long for its commit.
_MOST_ROWS, _PAUSE_SECONDS = 500, 0.2


async def keep_house(cluster: Cluster, db: Database, listened_for: Callable[[], float]) -> None:
    """Do the chores once a minute. `listened_for` gives the seconds since the last outage."""
    while True:
        try:
            await prune(db, now_us() - KEPT_US)
            if listened_for() > _QUIET_JOB_SECONDS:
                await end_quiet_jobs(cluster, db, now_us() - _QUIET_JOB_SECONDS * 1_000_000)
        except GpustreamError:  # `storage_down` reports a database that fails.
            pass
        await anyio.sleep(_ROUND_SECONDS)
        if listened_for() > _QUIET_JOB_SECONDS:
            forget_gone_hosts(cluster, now_us() - STOPPED_HOST_KEPT_US)


async def prune(db: Database, before_us: int) -> None:
    """Delete all that ended, and was also stored, before this time."""
    deleted = [_MOST_ROWS]

    def delete_some(connection: Connection) -> None:
        deleted[0] = history.prune(connection, before_us, _MOST_ROWS)
        deleted[0] += jobs.prune(connection, before_us, _MOST_ROWS)

    while deleted[0] >= _MOST_ROWS:
        db.write(delete_some)
        await db.flush()
        await anyio.sleep(_PAUSE_SECONDS)
    db.write_soon(inventory.prune, before_us)


async def end_quiet_jobs(cluster: Cluster, db: Database, before_us: int) -> None:
    """End the jobs that have had no record since this time, unless a GPU's sample names them."""
    now = time.monotonic()
    for name in await db.read(jobs.hosts_with_quiet_jobs, before_us):
        running: set[str] = set()
        if host := cluster.hosts.by_name.get(name):
            gpus = (gpu for gpu in host.gpus.values() if host.reading_of(gpu, now))
            running = {job_id for gpu in gpus for job_id in gpu.job_ids}
        db.write_soon(jobs.end_lost, name, before_us, running)


def forget_gone_hosts(cluster: Cluster, before_us: int) -> None:
    """Forget the hosts that stopped cleanly before this time, and have no alert."""
    for host in cluster.hosts.stopped_without_alerts():
        if host.last_seen_us < before_us or not host.is_node:
            cluster.forget(host, "its host has been forgotten")
