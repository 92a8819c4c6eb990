"""Keeps track of which job holds which device on one host, and charges each job for its use.

A *device* is a GPU or a *slice* of one, which means a MIG instance or an AMD partition. A job has
one `DeviceUsage`, called a *holding*, for each device that it holds. A sample is divided among the
jobs in four steps:

1. The device's `Meter` compares the sample with the previous one. For each quantity (power,
   utilisation, throttling, ECC errors, being up) it gives a `UsageInterval`: the value that applied
   from that quantity's previous reading until now. It gives none across a gap in the samples,
   except for counters, which have kept counting.
2. `sharing.shares` cuts the interval down to the part in which each job ran, and works out the
   job's fraction of that part. A slice counts by its size. Jobs on the same device split it
   equally, except that energy and utilisation follow their processes' use where that is known.
3. `_charge` adds value x seconds x fraction to each holding. Throttling and ECC errors are not
   divided, because every job on the GPU suffers them in full.
4. `_count_time` adds to `gpu_seconds`, and moves each holding's `counted_us` up to the sample. This
   time is counted even across a gap, because the job held the device all the same.

For example, a sample at 10 s shows a mean of 300 W since the sample at 0 s. Job A held the GPU
throughout, and job B joined it at 6 s. A is charged for 6 s alone and half of 4 s, which is 8 GPU
seconds and 2,400 J. B is charged 2 GPU seconds and 600 J.

Two rules follow from this:

- A job's last moments are covered by the first sample *after* its stop. So a stopped job stays open
  until that sample comes (`is_complete`) or is overdue, and only then does `close` give its totals.
- A charge is never taken back. If a stop is reported late, the job keeps what it has been charged.
  If a start is reported late, the job begins where the charges to other jobs end.

`SavedAccounting` holds all that is saved. The indexes beside it are built again from that.
"""

import copy
from collections import defaultdict, deque
from typing import NamedTuple

import msgspec

from gpustream.jobs.activity import Activity
from gpustream.jobs.meter import Meter, UsageInterval, fractions, names_device
from gpustream.jobs.network import NetworkTraffic
from gpustream.jobs.processes import ProcessUsage
from gpustream.jobs.sharing import Claim, Share, shares
from gpustream.jobs.totals import DeviceUsage, Job, figures
from gpustream.records import SLICES, Record, Value

_FORGET_GPU_AFTER_US = 600_000_000
# This many closed jobs are remembered, because a fault can be logged after its job has ended.
_MOST_RECENT = 64
_MOST_BREAKS = 16


class JobReport(NamedTuple):
    """This holds a job's totals, as `job` records."""

    job: Record
    devices: list[Record]
    """These records hold the same figures for each of the job's devices."""


class SavedAccounting(msgspec.Struct):
    """This is the part of a host's accounting that is saved. Its attribute names are stored."""

    meters: dict[str, Meter] = {}
    """This maps each device's id to its meter."""
    jobs: list[Job] = []
    """These are the open jobs: those that are running, and those that have stopped but are not
    closed."""


class HostAccounting:
    """This holds one host's open jobs and its devices' meters."""

    def __init__(self, idle_below: float) -> None:
        self.saved = SavedAccounting()
        self.processes, self.network = ProcessUsage(), NetworkTraffic()
        self._idle_below = idle_below
        self._recent: deque[Job] = deque(maxlen=_MOST_RECENT)
        self.breaks: deque[int] = deque(maxlen=_MOST_BREAKS)
        """These are the times at which sampling paused, as for a restart. They are kept, and not
        applied at once, because the event can arrive ahead of the samples from before the pause."""
        self.running: dict[str, Job] = {}
        self.stopped: list[Job] = []
        """These stopped jobs are waiting for their last samples, or for their next step."""
        self._paused: list[Job] = []
        self._by_id: dict[str, list[Job]] = {}
        self.aliases: dict[str, str] = {}
        """This maps the id in a job's cgroup to the id that its hook gave."""
        self._claims: dict[str, list[Claim]] = {}
        """This maps each GPU's id to the open jobs' holdings on that GPU and on its slices."""
        self._fractions: dict[str, dict[str, float]] = {}
        """For each GPU that has slices, this gives the fraction of the GPU that each slice is."""
        self.rebuild_indexes()

    def add(self, job: Job) -> None:
        """Add a job that has just started. It has no devices yet."""
        self.saved.jobs.append(job)
        self.running[job.id] = job
        self._by_id.setdefault(job.id, []).append(job)

    def open_jobs(self, job_id: str) -> list[Job]:
        """Return the jobs of this id that have not ended, oldest first."""
        return list(self._by_id.get(job_id, ()))

    def pause(self, job: Job, until_us: int) -> None:
        """Allow a job that is about to stop to be resumed by another step, until `until_us`."""
        job.resumable_us = until_us
        self._paused.append(job)

    def paused(self) -> list[Job]:
        """Return the stopped jobs that another step could still resume."""
        self._paused = [job for job in self._paused if job.resumable_us]
        return self._paused

    def assign_devices(self, job: Job, names: list[str], time_us: int) -> bool:
        """Give a job the named devices, and return whether it now holds more than before.

        A name that matches no known device is kept, since that device's first sample may yet come.
        """
        for name in names:
            if name not in job.wanted:
                job.wanted[name] = time_us
                job.is_checked = False
        count = len(job.holdings)
        for meter in self.saved.meters.values():
            self._match(job, meter)
        return len(job.holdings) > count

    def unknown_devices(self, job: Job) -> list[str]:
        """Return the job's device names that match no device which has given a sample."""
        known = [holding.tags for holding in job.holdings]
        known += (meter.tags for meter in self.saved.meters.values())
        return [name for name in job.wanted if not any(names_device(name, t) for t in known)]

    def jobs_sharing_devices(self, job: Job) -> list[Job]:
        """Return the other running or paused jobs that have one of this job's devices or names."""
        held = {holding.id for holding in job.holdings}
        return [
            other
            for other in (*self.running.values(), *self.paused())
            if other is not job
            if other.wanted.keys() & job.wanted.keys() or any(h.id in held for h in other.holdings)
        ]

    def stop(self, job: Job, time_us: int, reason: str) -> None:
        """Mark a job as stopped at `time_us`, or later if it has already been charged for more."""
        job.stop_us, job.reason = max(time_us, self.reached_us(job)), reason
        if self.running.get(job.id) is job:
            self.stopped.append(self.running.pop(job.id))

    def resume(self, job: Job) -> None:
        """Resume a paused job for its next step. It counts as having held its GPUs in between."""
        job.stop_us = job.resumable_us = job.awaited_us = None
        job.reason = ""
        # Time that was charged to other jobs during the pause must not be charged again.
        for holding in job.holdings:
            sharers = (other for _, other in self._claims[holding.gpu] if other.id == holding.id)
            holding.counted_us = max(other.counted_us for other in sharers)
        self.rebuild_indexes()

    def sampled_us(self) -> int:
        """Return the time of the host's latest sample, or -1 if there has been none."""
        return max((meter.sampled_us for meter in self.saved.meters.values()), default=-1)

    def reached_us(self, job: Job) -> int:
        """Return the time up to which the job has been charged."""
        return max([job.since_us, *(holding.counted_us for holding in job.holdings)])

    def is_complete(self, job: Job) -> bool:
        """Return whether the job has stopped, and the samples that cover its end have come."""
        if job.stop_us is None or job.resumable_us or not job.holdings:
            return False
        return all(meter.has_reached(job.stop_us) for meter in self._meters_of(job))

    def sample_timeout_us(self, job: Job) -> int:
        """Return how long to wait for the next samples of the job's devices."""
        return max((meter.sample_timeout_us for meter in self._meters_of(job)), default=2_000_000)

    def close(self, job: Job) -> JobReport:
        """Remove a stopped job from the open jobs, and return its final report."""
        assert job.stop_us is not None
        for gpu in {holding.gpu for holding in job.holdings if holding.counted_us < job.stop_us}:
            self._count_time(gpu, job.stop_us)
        report = self.report(job, job.stop_us, is_final=True)
        self.saved.jobs = [other for other in self.saved.jobs if other is not job]
        self.stopped = [other for other in self.stopped if other is not job]
        self.aliases.pop(job.alias, None)
        job.resumable_us = None
        if same_id := [other for other in self._by_id.pop(job.id) if other is not job]:
            self._by_id[job.id] = same_id
        for gpu in {holding.gpu for holding in job.holdings}:
            self._claims[gpu] = [claim for claim in self._claims[gpu] if claim[0] is not job]
        brief = [
            DeviceUsage(holding.tags, holding.since_us, holding.counted_us)
            for holding in job.holdings
        ]
        self._recent.append(msgspec.structs.replace(job, holdings=brief))
        return report

    def reports(self, jobs: list[Job], time_us: int) -> list[JobReport]:
        """Report many jobs of one moment, dividing each GPU's unsampled time only once."""
        divided: dict[str, dict[int, Share]] = {}
        return [self.report(job, time_us, divided=divided) for job in jobs]

    def report(
        self,
        job: Job,
        time_us: int,
        is_final: bool = False,
        divided: dict[str, dict[int, Share]] | None = None,
    ) -> JobReport:
        """Return a job's totals as of its last samples, or as of `time_us` if those are overdue.

        `divided` caches the shares of each GPU's unsampled time, for other reports of the same
        moment.
        """
        holdings, until_us = job.holdings, self.reached_us(job)
        if not is_final and time_us - until_us > self.sample_timeout_us(job):
            until_us = min(time_us, job.stop_us or time_us)
            # The unsampled time is added to copies, since late samples may still cover it.
            holdings = [copy.copy(holding) for holding in holdings]
            divided = {} if divided is None else divided
            for original, holding in zip(job.holdings, holdings, strict=True):
                if original.gpu not in divided:
                    unsampled = self._shares(original.gpu, None, time_us)
                    divided[original.gpu] = {id(share.holding): share for share in unsampled}
                if share := divided[original.gpu].get(id(original)):
                    _add_time(holding, share)
                holding.counted_us = max(holding.counted_us, until_us)
        common: dict[str, Value] = {"state": "ended" if is_final else "running"}
        common["start_us"] = job.start_us
        values = common | figures(holdings, job.since_us)
        values["duration_seconds"] = ((time_us if is_final else until_us) - job.since_us) / 1e6
        values["devices"] = ",".join(holding.id for holding in holdings)
        if is_final:
            values["reason"] = job.reason
        if job.attempt is not None:
            values["attempt"] = job.attempt
        # A database would keep only one of two records of a job that had the same time.
        time_us = max(time_us, job.reported_us + 1)
        rows = []
        for holding in holdings:
            device_values = common | figures([holding], holding.since_us)
            if holding.memory_total:
                device_values["memory_total_bytes"] = holding.memory_total
            rows.append(Record("job", time_us, holding.tags | {"job_id": job.id}, device_values))
        tags = dict(job.tags)
        if any("simulated" in holding.tags for holding in holdings):
            tags["simulated"] = "true"
        return JobReport(Record("job", time_us, tags, values), rows)

    def read(self, sample: Record) -> None:
        """Charge a sample of a GPU or a slice to the jobs that held the device."""
        tags, now = sample.tags, sample.time_us
        if not (meter := self.saved.meters.get(tags["id"])):
            meter = self.saved.meters[tags["id"]] = Meter(tags)
            for job in self.saved.jobs:
                self._match(job, meter)
            self.rebuild_indexes()
        if now <= meter.sampled_us:
            return
        if any(meter.sampled_us < break_us <= now for break_us in self.breaks):
            meter.interrupt()
        # A slice's size is known only once the other samples of its first poll have come too.
        is_size_known = meter.sampled_us >= 0 or tags["id"] == meter.gpu
        if sample.values.get("up") != 0:
            meter.tags = tags
        intervals = list(meter.read(sample))
        if claims := self._claims.get(meter.gpu):
            self._charge(meter, intervals, now)
            self._note_levels(claims, sample)
            if is_size_known:
                self._count_time(meter.gpu, now)

    def holders(self, record: Record) -> list[Claim]:
        """Return the jobs that held a record's device at the record's time, with their holdings.

        If the record names a process that belongs to one of those jobs, only that job is returned.
        """
        tags, values = record.tags, record.values
        device = tags["id"] if tags["entity"] in ("gpu", *SLICES) else tags.get("parent", "")
        gpu = meter.gpu if (meter := self.saved.meters.get(device)) else device
        claims = self._claims.get(gpu, [])
        if record.kind != "sample":
            claims = claims + [(j, h) for j in self._recent for h in j.holdings if h.gpu == gpu]
        instance = str(values.get("gpu_instance", ""))
        claims = [
            (job, holding)
            for job, holding in claims
            if job.holds(holding, record.time_us) and (device == gpu or holding.id in (device, gpu))
            if not instance or holding.tags.get("gpu_instance_id", instance) == instance
        ]
        owner = self.processes.owner(values.get("pid"))
        return [claim for claim in claims if claim[0].id == owner] or claims

    def shift(self, step_us: int) -> None:
        """Move every stored time by the amount that the clock was set."""
        for job in (*self.saved.jobs, *self._recent):
            job.shift(step_us)
        for meter in self.saved.meters.values():
            meter.shift(step_us)
        self.breaks.clear()

    def forget_stale(self, time_us: int) -> None:
        """Forget the devices that no longer give samples and that no job holds.

        A GPU is forgotten after ten minutes. A slice is forgotten as soon as its sample is overdue,
        provided that its GPU has given a later one, which shows that the slice was removed.
        """
        meters = self.saved.meters
        gone = [
            name
            for name, meter in meters.items()
            if time_us - meter.sampled_us
            > (_FORGET_GPU_AFTER_US if meter.gpu == name else meter.sample_timeout_us)
            if not any(
                name in (holding.id, holding.gpu) for _, holding in self._claims.get(meter.gpu, ())
            )
            if meters.get(meter.gpu, meter).sampled_us > meter.sampled_us or meter.gpu == name
        ]
        for name in gone:
            del meters[name]
        if gone:
            self.rebuild_indexes()

    def rebuild_indexes(self) -> None:
        """Build the indexes again, after the jobs were replaced or the devices have changed."""
        jobs = self.saved.jobs
        self.running = {job.id: job for job in jobs if job.stop_us is None}
        self.stopped = [job for job in jobs if job.stop_us is not None]
        self._paused = [job for job in self.stopped if job.resumable_us]
        self._by_id = {}
        for job in jobs:
            self._by_id.setdefault(job.id, []).append(job)
        self.aliases = {job.alias: job.id for job in jobs if job.alias}
        claims, slices = defaultdict(list), defaultdict(list)
        for job in self.saved.jobs:
            for holding in job.holdings:
                claims[holding.gpu].append((job, holding))
        for name, meter in self.saved.meters.items():
            if name != meter.gpu:
                slices[meter.gpu].append(meter)
        self._claims = dict(claims)
        self._fractions = {gpu: fractions(meters) for gpu, meters in slices.items()}

    def _match(self, job: Job, meter: Meter) -> None:
        """Give the job a holding on the meter's device, if it names that device and lacks one."""
        tags = meter.tags
        times = [at for name, at in job.wanted.items() if names_device(name, tags)]
        # A job that holds a GPU needs no holding on its slices. Nor does it get a new GPU that has
        # taken over the index of one that it holds.
        index = tags.get("index") if tags["entity"] == "gpu" and meter.sampled_us < 0 else None
        if not times or any(
            holding.id in (tags["id"], meter.gpu) or (index and holding.tags.get("index") == index)
            for holding in job.holdings
            if holding.tags.get("vendor") == tags.get("vendor")
        ):
            return
        if (since_us := min(times)) < meter.sampled_us:
            # The job's start arrived late. Usage that was already charged to other jobs is not
            # moved.
            others = (j for j in (*self.saved.jobs, *self._recent) if j is not job)
            overlapping = (h for j in others for h in j.holdings if h.gpu == meter.gpu)
            is_whole = tags["id"] == meter.gpu
            taken = [h.counted_us for h in overlapping if is_whole or h.id in (tags["id"], h.gpu)]
            since_us = max(since_us, min(meter.sampled_us, max(taken, default=0)))
        if job.stop_us is None or since_us < job.stop_us:
            job.holdings.append(holding := DeviceUsage(tags, since_us, since_us))
            self._claims.setdefault(meter.gpu, []).append((job, holding))
            job.has_news = True

    def _meters_of(self, job: Job) -> list[Meter]:
        """Return the meters of the job's devices, and of the GPUs that its slices are on."""
        names = {name for holding in job.holdings for name in (holding.id, holding.gpu)}
        return [meter for name in names if (meter := self.saved.meters.get(name))]

    def _shares(self, gpu: str, since_us: int | None, until_us: int) -> list[Share]:
        """Divide a span of a GPU's time among the holdings on it."""
        claims = self._claims[gpu]
        loads = self.processes.loads(until_us) if len(claims) > 1 else {}
        return shares(claims, since_us, until_us, self._fractions.get(gpu, {}), loads)

    def _count_time(self, gpu: str, until_us: int) -> None:
        """Bring `gpu_seconds` of every holding on a GPU up to `until_us`."""
        for share in self._shares(gpu, None, until_us):
            _add_time(share.holding, share)
            share.holding.counted_us = share.until_us

    def _charge(self, meter: Meter, intervals: list[UsageInterval], now: int) -> None:
        """Add each job's share of the intervals that end at `now` to its totals."""
        device, shares_by_start = meter.tags["id"], {}
        for what, since_us, value in intervals:
            if since_us not in shares_by_start:
                shares_by_start[since_us] = self._shares(meter.gpu, since_us, now)
            divided = shares_by_start[since_us]
            last_us = max((share.until_us for share in divided), default=0) if what == "ecc" else 0
            for share in divided:
                holding, seconds = share.holding, share.seconds
                if what == "watts":
                    # The counter does not say when in a gap the energy was used, so only a job
                    # that ran for nearly all of the gap is charged for it.
                    if since_us < meter.blind_us and seconds < 0.9 * (now - since_us) / 1e6:
                        continue
                    holding.joules += value * seconds * share.of_energy
                    holding.joules_seconds += seconds
                elif what == "throttled":
                    holding.throttled_seconds = (holding.throttled_seconds or 0.0) + value * seconds
                elif what == "ecc":
                    # The errors' exact time is unknown, so they go to the last jobs on the GPU.
                    errors = int(value) if share.until_us == last_us else 0
                    holding.ecc_errors = (holding.ecc_errors or 0) + errors
                elif what == "up" and holding.id == device:
                    holding.up_seconds += seconds
                    if not holding.xids:  # AMD GPUs have no Xids, so theirs stay unmeasured.
                        holding.xids = None if holding.tags.get("vendor") == "amd" else 0
                elif holding.id == device:
                    holding.util = util = min(max(value, 0.0), 100.0) * share.of_work
                    holding.busy_seconds += util * seconds / 100
                    if util < self._idle_below:
                        holding.idle_seconds += seconds
                    level = round(util)
                    span_us = share.until_us - share.since_us
                    holding.util_us[level] = holding.util_us.get(level, 0) + span_us

    def _note_levels(self, claims: list[Claim], sample: Record) -> None:
        """Note a sample's activity and memory in its device's holdings. These need no interval."""
        device, values = sample.tags["id"], sample.values
        holders = [
            (job, holding)
            for job, holding in claims
            if holding.id == device and job.holds(holding, sample.time_us)
        ]
        for job, holding in holders:
            if len(holders) == 1 and device == holding.gpu:
                holding.activity = holding.activity or Activity()
                holding.activity.note(
                    sample.time_us, values, self.network.traffic_of(device, sample.time_us)
                )
            else:  # The GPU's power says nothing of one job's share of it.
                holding.activity = None
            used = values.get("memory_used_bytes")
            if len(holders) > 1:  # The device's figure includes the other jobs' memory.
                used = self.processes.memory(job.id, device, sample.time_us)
            if isinstance(used, int):
                holding.memory_peak = max(holding.memory_peak or 0, used)
            if isinstance(total := values.get("memory_total_bytes"), int):
                holding.memory_total = total
            if values.get("up") == 0:
                holding.util = None


def _add_time(holding: DeviceUsage, share: Share) -> None:
    """Add a share's time to a holding's `gpu_seconds` and `shared_seconds`."""
    holding.gpu_seconds += share.seconds * share.of_gpu
    holding.shared_seconds += share.seconds * share.shared
