"""Keeps track of which of one host's GPUs give samples, and whether they are up.

`gpu_missing` and `driver_hung` are decided from this. It is not saved, so a restart counts afresh.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from gpustream.records import Record

SECOND_US = 1_000_000
# Until a GPU's second sample, its interval is not known.
_FIRST_GAP_US = 100 * SECOND_US
# GPUs that come back from one stall need not do so in the same poll.
_RETURN_US = 5 * SECOND_US
# A down GPU waits this much longer for samples that show whether its peers are down too.
_PEERS_US = 15 * SECOND_US
# Without persistence mode, a new driver process takes seconds for each GPU.
_RESTART_US = 30 * SECOND_US
# amdgpu refuses every sensor read during a reset, and the GPUs of an XGMI hive reset together.
_RESET_US = 120 * SECOND_US
_AFTER_RESET_US = 10 * SECOND_US

Verdict = Literal["alone", "together", "too soon"]


@dataclass(slots=True)
class _Gpu:
    vendor: str | None
    seen_us: int
    gap_us: int = _FIRST_GAP_US
    is_up: bool = True
    since_us: int = 0
    """The GPU went up, or down, at this time."""
    up_us: int = 0
    """This is the time of the last sample in which it was up."""


class SampledGpus:
    """This is the view of one host's GPUs together."""

    def __init__(self, tags: dict[str, str]) -> None:
        self.tags = tags
        """These are the tags for an alert about the node."""
        self.counted_us = self._crashed_us = 0
        self.is_counted = False
        """This is true if the host's GPUs are watched, so that their number matters."""
        self.listed = 0
        """This is how many GPUs the driver lists. It is 0 again once they have all given a
        sample."""
        self._gpus: dict[str, _Gpu] = {}
        self._resets: dict[str, int] = {}
        """For each GPU that amdgpu is resetting, this is the time until which any AMD GPU may be
        down."""

    def note(self, sample: Record) -> None:
        """Note a sample of one GPU."""
        now, is_up = sample.time_us, sample.values.get("up") != 0
        if len(self._gpus) >= self.listed:
            self.listed = 0
        if (gpu := self._gpus.get(sample.tags["id"])) is None:
            gpu = self._gpus[sample.tags["id"]] = _Gpu(sample.tags.get("vendor"), now, since_us=now)
            self._gpus = {name: self._gpus[name] for name in self.present()}
        elif now > gpu.seen_us:
            gpu.seen_us, gpu.gap_us = now, now - gpu.seen_us
        if is_up != gpu.is_up:
            gpu.is_up, gpu.since_us = is_up, now
        if is_up:
            gpu.up_us = now
            if now > self._crashed_us:
                self._crashed_us = 0

    def present(self) -> set[str]:
        """Return the ids of the GPUs whose samples are still coming.

        This goes by the host's newest sample and not by the clock, so a pause of the agent loses
        none.
        """
        newest_us = max((gpu.seen_us for gpu in self._gpus.values()), default=0)
        return {
            name
            for name, gpu in self._gpus.items()
            if newest_us - gpu.seen_us <= 3 * gpu.gap_us + 10 * SECOND_US
        }

    def has_whole_poll(self) -> bool:
        """Return whether every GPU has had time to give a sample, so that the count is complete."""
        return bool(self.listed) or any(gpu.gap_us != _FIRST_GAP_US for gpu in self._gpus.values())

    def note_crash(self, time_us: int) -> None:
        """Note that the driver process has crashed, which excuses its GPUs while it restarts."""
        self._crashed_us = self._crashed_us or time_us

    def note_reset(self, event: Record) -> None:
        """Note that amdgpu has begun or ended a reset."""
        code, gpu = event.tags.get("code"), event.tags["id"]
        if code == "begun":
            self._resets[gpu] = event.time_us + _RESET_US
        elif gpu in self._resets:
            self._resets[gpu] = min(self._resets[gpu], event.time_us + _AFTER_RESET_US)

    def is_resetting(self, sample: Record) -> bool:
        """Return whether a reset by amdgpu explains why this GPU is down."""
        until_us = max(self._resets.values(), default=0)
        return sample.tags.get("vendor") != "nvidia" and sample.time_us < until_us

    def shift(self, step_us: int) -> None:
        """Move every time by the amount that the clock was set."""
        self._resets = {gpu: until_us + step_us for gpu, until_us in self._resets.items()}
        self.counted_us += step_us
        self._crashed_us += step_us if self._crashed_us else 0
        for gpu in self._gpus.values():
            gpu.seen_us += step_us
            gpu.since_us += step_us
            gpu.up_us += step_us if gpu.up_us else 0

    def verdict(self, name: str, hold_us: int, lost: Collection[str]) -> Verdict:
        """Return whether a down GPU is down alone or together with its peers, or it is too soon to
        say.

        It must have been down for `hold_us`. The GPUs in `lost` have their own alerts, and do not
        count as peers.
        """
        down = self._gpus[name]
        down_us = down.seen_us - down.since_us
        if down_us < hold_us or 0 <= down.seen_us - self._crashed_us < _RESTART_US:
            return "too soon"
        peers = self.present().difference(lost, [name])
        others = [gpu for peer in peers if (gpu := self._gpus[peer]).vendor == down.vendor]
        if not others or any(gpu.up_us >= down.since_us for gpu in others):
            return "alone"
        # GPUs whose calls are stuck behind this one's are reported down one by one, at their polls.
        unheard = [gpu for gpu in others if gpu.is_up]
        if unheard and down_us < hold_us + _PEERS_US:
            return "too soon"
        is_overdue = all(down.seen_us - gpu.seen_us > 1.5 * gpu.gap_us for gpu in unheard)
        return "together" if is_overdue else "alone"

    def has_returned(self, name: str, lost: Collection[str]) -> bool:
        """Return whether this GPU is up, and every vendor's driver is answering again."""
        now, gpus = (
            self._gpus[name].seen_us,
            [self._gpus[other] for other in self.present() - {*lost}],
        )
        for vendor in {gpu.vendor for gpu in gpus}:
            of_vendor = [gpu for gpu in gpus if gpu.vendor == vendor]
            is_back = any(gpu.is_up and now - gpu.since_us >= _RETURN_US for gpu in of_vendor)
            if not (is_back or all(gpu.is_up for gpu in of_vendor)):
                return False
        return self._gpus[name].is_up
