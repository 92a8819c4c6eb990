"""One host's jobs: who holds which device, and what each has used."""

import copy
from collections import defaultdict, deque
from typing import NamedTuple

import msgspec

from gpustream.jobs.meter import Meter, UsageInterval, fractions, names_device
from gpustream.jobs.processes import ProcessUsage
from gpustream.jobs.sharing import Claim, Share, shares
from gpustream.jobs.totals import DeviceUsage, Job, figures
from gpustream.records import SLICES, Record, Value

_FORGET_US = 600_000_000
# A fault can be logged after its job has been reported as ended.
_MOST_RECENT = 64
_MOST_BREAKS = 16


class JobReport(NamedTuple):
    job: Record
    devices: list[Record]
    """The same figures for each of them."""


class SavedAccounting(msgspec.Struct):
    """What is stored."""

    meters: dict[str, Meter] = {}
    jobs: list[Job] = []
    """Those that run, and those that have stopped and wait for their last samples."""


class HostAccounting:
    def __init__(self, idle_below: float) -> None:
        self.pages = SavedAccounting()
        self.processes = ProcessUsage()
        self._idle_below = idle_below
        self._recent: deque[Job] = deque(maxlen=_MOST_RECENT)
        self.breaks: deque[int] = deque(maxlen=_MOST_BREAKS)
        """When sampling was known to pause. Word of that can overtake the samples before it."""
        self.running: dict[str, Job] = {}
        self.stopped: list[Job] = []
        """Those that wait for their last samples, or for their next step."""
        self._paused: list[Job] = []
        self._by_id: dict[str, list[Job]] = {}
        self.aliases: dict[str, str] = {}
        """This maps the id in a job's cgroup to the id that its hook gave."""
        self._claims: dict[str, list[Claim]] = {}
        self._fractions: dict[str, dict[str, float]] = {}
        self.review()

    def add(self, job: Job) -> None:
        self.pages.jobs.append(job)
        self.running[job.id] = job
        self._by_id.setdefault(job.id, []).append(job)

    def open_jobs(self, job_id: str) -> list[Job]:
        """Return the jobs of this id that have not ended, oldest first."""
        return list(self._by_id.get(job_id, ()))

    def pause(self, job: Job, until_us: int) -> None:
        """Let a job that is about to stop go on with another step, up to this time."""
        job.resumable_us = until_us
        self._paused.append(job)

    def paused(self) -> list[Job]:
        self._paused = [job for job in self._paused if job.resumable_us]
        return self._paused

    def give(self, job: Job, names: list[str], time_us: int) -> bool:
        """Whether that has added to its devices. Those that are not known yet may come later."""
        for name in names:
            job.is_checked &= name in job.wanted
            job.wanted.setdefault(name, time_us)
        count = len(job.holdings)
        for meter in self.pages.meters.values():
            self._match(job, meter)
        return len(job.holdings) > count

    def unknown_devices(self, job: Job) -> list[str]:
        """Return the names that the job was given which fit no device that has given a sample."""
        known = [one.tags for one in job.holdings]
        known += (meter.tags for meter in self.pages.meters.values())
        return [name for name in job.wanted if not any(names_device(name, t) for t in known)]

    def jobs_sharing_devices(self, job: Job) -> list[Job]:
        """Return the running and paused jobs that hold one of its devices, or its name."""
        held = {one.id for one in job.holdings}
        return [
            other
            for other in (*self.running.values(), *self.paused())
            if other is not job
            if other.wanted.keys() & job.wanted.keys() or any(h.id in held for h in other.holdings)
        ]

    def stop(self, job: Job, time_us: int, reason: str) -> None:
        """What has been charged stays so, though the word comes late."""
        job.stop_us, job.reason = max(time_us, self.reached_us(job)), reason
        if self.running.get(job.id) is job:
            self.stopped.append(self.running.pop(job.id))

    def resume(self, job: Job) -> None:
        """Let a job go on with its next step. It has held its GPUs all the while."""
        job.stop_us = job.resumable_us = job.awaited_us = None
        job.reason = ""
        for one in job.holdings:  # but what has gone to others on its devices stays theirs
            sharers = (other for _, other in self._claims[one.gpu] if other.id == one.id)
            one.counted_us = max(other.counted_us for other in sharers)
        self.review()

    def sampled_us(self) -> int:
        return max((meter.sampled_us for meter in self.pages.meters.values()), default=-1)

    def reached_us(self, job: Job) -> int:
        return max([job.since_us, *(one.counted_us for one in job.holdings)])

    def is_complete(self, job: Job) -> bool:
        """Whether it has stopped, and the samples that tell of its end have come."""
        if job.stop_us is None or job.resumable_us or not job.holdings:
            return False
        return all(meter.has_reached(job.stop_us) for meter in self._meters_of(job))

    def patience_us(self, job: Job) -> int:
        return max((meter.patience_us for meter in self._meters_of(job)), default=2_000_000)

    def close(self, job: Job) -> JobReport:
        assert job.stop_us is not None
        for gpu in {one.gpu for one in job.holdings if one.counted_us < job.stop_us}:
            self._count_time(gpu, job.stop_us)
        report = self.report(job, job.stop_us, is_final=True)
        self.pages.jobs = [other for other in self.pages.jobs if other is not job]
        self.stopped = [other for other in self.stopped if other is not job]
        self.aliases.pop(job.alias, None)
        job.resumable_us = None
        if namesakes := [other for other in self._by_id.pop(job.id) if other is not job]:
            self._by_id[job.id] = namesakes
        for gpu in {one.gpu for one in job.holdings}:
            self._claims[gpu] = [claim for claim in self._claims[gpu] if claim[0] is not job]
        brief = [DeviceUsage(one.tags, one.since_us, one.counted_us) for one in job.holdings]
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
        """As of its last samples, or as of `time_us` if they have ceased."""
        holdings, until_us = job.holdings, self.reached_us(job)
        if not is_final and time_us - until_us > self.patience_us(job):
            until_us = min(time_us, job.stop_us or time_us)
            holdings = [copy.copy(one) for one in holdings]
            divided = {} if divided is None else divided
            for own, one in zip(job.holdings, holdings, strict=True):
                if own.gpu not in divided:
                    divided[own.gpu] = {
                        id(s.holding): s for s in self._shares(own.gpu, None, time_us)
                    }
                if share := divided[own.gpu].get(id(own)):
                    _add_time(one, share)
                one.counted_us = max(one.counted_us, until_us)
        head: dict[str, Value] = {"state": "ended" if is_final else "running"}
        head["start_us"] = job.start_us
        values = head | figures(holdings, job.since_us)
        values["duration_seconds"] = ((time_us if is_final else until_us) - job.since_us) / 1e6
        values["devices"] = ",".join(one.id for one in holdings)
        values |= {"reason": job.reason} if is_final else {}
        values |= {} if job.attempt is None else {"attempt": job.attempt}
        time_us, rows = max(time_us, job.reported_us + 1), []
        for one in holdings:
            own_values = head | figures([one], one.since_us)
            own_values |= {"memory_total_bytes": one.memory_total} if one.memory_total else {}
            rows.append(Record("job", time_us, one.tags | {"job_id": job.id}, own_values))
        made_up = {"simulated": "true"} if any("simulated" in h.tags for h in holdings) else {}
        return JobReport(Record("job", time_us, job.tags | made_up, values), rows)

    def read(self, sample: Record) -> None:
        """Takes a GPU's or a slice's sample."""
        tags, now = sample.tags, sample.time_us
        if not (meter := self.pages.meters.get(tags["id"])):
            meter = self.pages.meters[tags["id"]] = Meter(tags)
            for job in self.pages.jobs:
                self._match(job, meter)
            self.review()
        if now <= meter.sampled_us:
            return
        if any(meter.sampled_us < break_us <= now for break_us in self.breaks):
            meter.interrupt()
        # A slice's size is known only once the others of its first poll have come too.
        is_size_known = meter.sampled_us >= 0 or tags["id"] == meter.gpu
        if sample.values.get("up") != 0:
            meter.tags = tags
        stretches = list(meter.read(sample))
        if claims := self._claims.get(meter.gpu):
            self._charge(meter, stretches, now)
            self._note_levels(claims, sample)
            if is_size_known:
                self._count_time(meter.gpu, now)

    def holders(self, record: Record) -> list[Claim]:
        """Of the device that a record is about, at its time. One job, if its process tells."""
        tags, values = record.tags, record.values
        device = tags["id"] if tags["entity"] in ("gpu", *SLICES) else tags.get("parent", "")
        gpu = meter.gpu if (meter := self.pages.meters.get(device)) else device
        claims = self._claims.get(gpu, [])
        if record.kind != "sample":
            claims = claims + [(j, h) for j in self._recent for h in j.holdings if h.gpu == gpu]
        instance = str(values.get("gpu_instance", ""))
        claims = [
            (job, one)
            for job, one in claims
            if job.holds(one, record.time_us) and (device == gpu or one.id in (device, gpu))
            if not instance or one.tags.get("gpu_instance_id", instance) == instance
        ]
        owner = self.processes.owner(values.get("pid"))
        return [claim for claim in claims if claim[0].id == owner] or claims

    def shift(self, step_us: int) -> None:
        """The clock has been set."""
        for job in (*self.pages.jobs, *self._recent):
            job.shift(step_us)
        for meter in self.pages.meters.values():
            meter.shift(step_us)
        self.breaks.clear()

    def tidy(self, time_us: int) -> None:
        """Forgets the devices that have gone and that no job holds."""
        meters = self.pages.meters
        gone = [
            name
            for name, meter in meters.items()
            if time_us - meter.sampled_us > (meter.patience_us if meter.gpu != name else _FORGET_US)
            if not any(name in (one.id, one.gpu) for _, one in self._claims.get(meter.gpu, ()))
            if meters.get(meter.gpu, meter).sampled_us > meter.sampled_us or meter.gpu == name
        ]
        for name in gone:
            del meters[name]
        if gone:
            self.review()

    def review(self) -> None:
        """Build the indexes again, after the jobs were replaced or the devices have changed."""
        jobs = self.pages.jobs
        self.running = {job.id: job for job in jobs if job.stop_us is None}
        self.stopped = [job for job in jobs if job.stop_us is not None]
        self._paused = [job for job in self.stopped if job.resumable_us]
        self._by_id = {}
        for job in jobs:
            self._by_id.setdefault(job.id, []).append(job)
        self.aliases = {job.alias: job.id for job in jobs if job.alias}
        claims, slices = defaultdict(list), defaultdict(list)
        for job in self.pages.jobs:
            for holding in job.holdings:
                claims[holding.gpu].append((job, holding))
        for name, meter in self.pages.meters.items():
            if name != meter.gpu:
                slices[meter.gpu].append(meter)
        self._claims = dict(claims)
        self._fractions = {gpu: fractions(own) for gpu, own in slices.items()}

    def _match(self, job: Job, meter: Meter) -> None:
        tags = meter.tags
        times = [at for name, at in job.wanted.items() if names_device(name, tags)]
        # To have the GPU is to have its slices, and an index may be another GPU's by now.
        index = tags.get("index") if tags["entity"] == "gpu" and meter.sampled_us < 0 else None
        if not times or any(
            one.id in (tags["id"], meter.gpu) or (index and one.tags.get("index") == index)
            for one in job.holdings
            if one.tags.get("vendor") == tags.get("vendor")
        ):
            return
        if (since_us := min(times)) < meter.sampled_us:
            # The job's start arrived late. Usage that was already charged to other jobs is not
            # moved.
            others = (j for j in (*self.pages.jobs, *self._recent) if j is not job)
            overlapping = (h for j in others for h in j.holdings if h.gpu == meter.gpu)
            is_whole = tags["id"] == meter.gpu
            taken = [h.counted_us for h in overlapping if is_whole or h.id in (tags["id"], h.gpu)]
            since_us = max(since_us, min(meter.sampled_us, max(taken, default=0)))
        if job.stop_us is None or since_us < job.stop_us:
            job.holdings.append(holding := DeviceUsage(tags, since_us, since_us))
            self._claims.setdefault(meter.gpu, []).append((job, holding))
            job.has_news = True

    def _meters_of(self, job: Job) -> list[Meter]:
        names = {name for one in job.holdings for name in (one.id, one.gpu)}
        return [meter for name in names if (meter := self.pages.meters.get(name))]

    def _shares(self, gpu: str, since_us: int | None, until_us: int) -> list[Share]:
        claims = self._claims[gpu]
        loads = self.processes.loads(until_us) if len(claims) > 1 else {}
        return shares(claims, since_us, until_us, self._fractions.get(gpu, {}), loads)

    def _count_time(self, gpu: str, until_us: int) -> None:
        for share in self._shares(gpu, None, until_us):
            _add_time(share.holding, share)
            share.holding.counted_us = share.until_us

    def _charge(self, meter: Meter, stretches: list[UsageInterval], now: int) -> None:
        device, spans = meter.tags["id"], {}
        for what, since_us, value in stretches:
            if since_us not in spans:
                spans[since_us] = self._shares(meter.gpu, since_us, now)
            last_us = max((s.until_us for s in spans[since_us]), default=0) if what == "ecc" else 0
            for share in spans[since_us]:
                one, seconds = share.holding, share.seconds
                if what == "watts":
                    # Of a time without samples, the counter does not tell who used how much.
                    if since_us < meter.blind_us and seconds < 0.9 * (now - since_us) / 1e6:
                        continue
                    one.joules += value * seconds * share.of_energy
                    one.joules_seconds += seconds
                elif what == "throttled":
                    one.throttled_seconds = (one.throttled_seconds or 0.0) + value * seconds
                elif what == "ecc":  # when they came is unknown, so they go to the latest holders
                    is_last = share.until_us == last_us
                    one.ecc_errors = (one.ecc_errors or 0) + int(value) * is_last
                elif what == "up" and one.id == device:
                    one.up_seconds += seconds
                    one.xids = one.xids or (0 if one.tags.get("vendor") != "amd" else None)
                elif one.id == device:
                    one.util = util = min(max(value, 0.0), 100.0) * share.of_work
                    one.busy_seconds += util * seconds / 100
                    one.idle_seconds += seconds * (util < self._idle_below)
                    level = round(util)
                    one.util_us[level] = one.util_us.get(level, 0) + share.until_us - share.since_us

    def _note_levels(self, claims: list[Claim], sample: Record) -> None:
        device, values = sample.tags["id"], sample.values
        own = [(j, one) for j, one in claims if one.id == device and j.holds(one, sample.time_us)]
        for job, one in own:
            used = values.get("memory_used_bytes")
            if len(own) > 1:  # the device's figure is no one job's
                used = self.processes.memory(job.id, device, sample.time_us)
            if isinstance(used, int):
                one.memory_peak = max(one.memory_peak or 0, used)
            if isinstance(total := values.get("memory_total_bytes"), int):
                one.memory_total = total
            if values.get("up") == 0:
                one.util = None


def _add_time(holding: DeviceUsage, share: Share) -> None:
    holding.gpu_seconds += share.seconds * share.of_gpu
    holding.shared_seconds += share.seconds * share.shared
