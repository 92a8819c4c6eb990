"""Adds up the jobs' GPU time and energy by their owners, for any period.

A job that lies partly in the period counts in proportion to its time there. So the periods of a
year add up to that year, whatever their boundaries are.
"""

from sqlite3 import Connection
from typing import Literal, NamedTuple, get_args

from gpustream.formats import csv
from gpustream.server.store.job_totals import Totals

By = Literal["user", "account", "namespace"]
END_OF_TIME_US = 2**62
_DAY_US = 86_400_000_000

# `daily_usage` has all of each job that ends on a whole day of the period. The second part corrects
# that for the few jobs which begin before the period, or which end outside those days.
_QUERY = """
    SELECT owner, sum(gpu_seconds), sum(idle_gpu_seconds), sum(joules), sum(jobs) FROM (
        SELECT {by} AS owner, gpu_seconds, idle_gpu_seconds, joules, jobs
        FROM daily_usage WHERE day >= :first_day AND day < :end_day
        UNION ALL
        SELECT owner, gpu_seconds * (share - is_in_days), idle_gpu_seconds * (share - is_in_days),
            joules * (share - is_in_days), 1 - is_in_days
        FROM (
            SELECT {by} AS owner, gpu_seconds, idle_gpu_seconds, joules,
                end_us >= :days_since AND end_us < :days_until AS is_in_days,
                coalesce(
                    1.0 * (min(end_us, :until) - max(start_us, :since)) / (end_us - start_us), 1
                ) AS share
            FROM jobs INDEXED BY jobs_by_end
            WHERE end_us >= :since AND start_us < :until
                AND (start_us < :since OR end_us < :days_since OR end_us >= :days_until)
        )
    )
    GROUP BY owner HAVING sum(jobs) > 0 ORDER BY 2 DESC, 1
"""


class Usage(NamedTuple):
    """This is what one user, account or namespace has used. An empty `owner` means none."""

    owner: str
    gpu_hours: float
    idle_gpu_hours: float
    energy_kwh: float
    jobs: int

    def summary(self, by: By) -> dict[str, str | float]:
        """Return the row that `gpustream usage --json` prints."""
        row = self._asdict()
        return {by: row.pop("owner")} | row


def as_csv(by: By, rows: list[Usage]) -> bytes:
    """Return a report as CSV, with the keys of `Usage.summary` as its heading."""
    return csv.encode_table([by, *Usage._fields[1:]], rows)


def owner_of(totals: Totals) -> list[str]:
    """Return a run's user, account and namespace."""
    return [totals.tags.get(tag, "") for tag in get_args(By)]


def figures_of(totals: Totals) -> tuple[float, float, float]:
    """Return a run's GPU seconds, idle GPU seconds and joules."""
    return totals.total("gpu_seconds"), totals.idle_gpu_seconds, totals.total("energy_joules")


def count(db: Connection, totals: Totals, sign: int) -> None:
    """Add a run to its day's usage, or with a `sign` of -1, take it away."""
    key = totals.end_us // _DAY_US, *owner_of(totals)
    db.execute(
        "INSERT INTO daily_usage VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8) "
        "ON CONFLICT (day, user, account, namespace) DO UPDATE SET jobs = jobs + ?5, "
        "gpu_seconds = gpu_seconds + ?6, idle_gpu_seconds = idle_gpu_seconds + ?7, "
        "joules = joules + ?8",
        (*key, sign, *(sign * figure for figure in figures_of(totals))),
    )
    if sign < 0:
        db.execute(
            "DELETE FROM daily_usage "
            "WHERE day = ? AND user = ? AND account = ? AND namespace = ? AND jobs = 0",
            key,
        )


def report(db: Connection, by: By, since_us: int, until_us: int) -> list[Usage]:
    """Return each owner's usage in a period, the one with the most GPU hours first."""
    assert by in get_args(By)
    first_day, end_day = -(-since_us // _DAY_US), until_us // _DAY_US
    period = {"since": since_us, "until": until_us, "first_day": first_day, "end_day": end_day}
    period |= {"days_since": first_day * _DAY_US, "days_until": end_day * _DAY_US}
    return [
        Usage(
            owner, _rounded(seconds / 3600), _rounded(idle / 3600), _rounded(joules / 3.6e6), jobs
        )
        for owner, seconds, idle, joules, jobs in db.execute(_QUERY.format(by=by), period)
    ]


def _rounded(figure: float) -> float:
    """Round away the error that adding and taking away leaves in a sum."""
    return max(0.0, round(figure, 6))
