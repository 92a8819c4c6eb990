"""What the samples of one host say of its GPUs together. A restart counts anew."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from gpustream.records import Record

SECOND_US = 1_000_000
# Until a GPU's second sample, its interval is not known.
_FIRST_GAP_US = 100 * SECOND_US
# GPUs that come back from one stall need not do so in the same poll.
_RETURN_US = 5 * SECOND_US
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
    """When it became as it is."""
    up_us: int = 0
    """When it was last up."""


class SampledGpus:
    def __init__(self, tags: dict[str, str]) -> None:
        self.tags = tags
        """Those of the node."""
        self.counted_us = self._crashed_us = 0
        self.is_counted = False
        """Whether this host's GPUs are watched, so that it matters how many there are."""
        self.listed = 0
        """How many GPUs the driver lists, until they have all given a sample."""
        self._gpus: dict[str, _Gpu] = {}
        self._resets: dict[str, int] = {}
        """By GPU: until when its reset explains why AMD GPUs do not answer."""

    def note(self, sample: Record) -> None:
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
            self._crashed_us = self._crashed_us if now <= self._crashed_us else 0

    def present(self) -> set[str]:
        """By the newest sample and not the clock, so that a pause of the agent loses none."""
        newest_us = max((gpu.seen_us for gpu in self._gpus.values()), default=0)
        return {
            name
            for name, gpu in self._gpus.items()
            if newest_us - gpu.seen_us <= 3 * gpu.gap_us + 10 * SECOND_US
        }

    def has_whole_poll(self) -> bool:
        """Return whether every GPU has had its turn, so that the count can be believed."""
        return bool(self.listed) or any(gpu.gap_us != _FIRST_GAP_US for gpu in self._gpus.values())

    def note_crash(self, time_us: int) -> None:
        self._crashed_us = self._crashed_us or time_us

    def note_reset(self, event: Record) -> None:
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
        self._resets = {gpu: until_us + step_us for gpu, until_us in self._resets.items()}
        self.counted_us += step_us
        self._crashed_us += step_us if self._crashed_us else 0
        for gpu in self._gpus.values():
            gpu.seen_us += step_us
            gpu.since_us += step_us
            gpu.up_us += step_us if gpu.up_us else 0

    def verdict(self, name: str, hold_us: int, lost: Collection[str]) -> Verdict:
        """On a GPU that is down. Those in `lost` have had their own alert."""
        own = self._gpus[name]
        down_us = own.seen_us - own.since_us
        if down_us < hold_us or 0 <= own.seen_us - self._crashed_us < _RESTART_US:
            return "too soon"
        peers = self.present().difference(lost, [name])
        others = [gpu for peer in peers if (gpu := self._gpus[peer]).vendor == own.vendor]
        if not others or any(gpu.up_us >= own.since_us for gpu in others):
            return "alone"
        # Those that wait behind it are found to be hung one by one, each at its own next poll.
        unheard = [gpu for gpu in others if gpu.is_up]
        if unheard and down_us < hold_us + _PEERS_US:
            return "too soon"
        is_overdue = all(own.seen_us - gpu.seen_us > 1.5 * gpu.gap_us for gpu in unheard)
        return "together" if is_overdue else "alone"

    def has_returned(self, name: str, paged: Collection[str]) -> bool:
        """Whether this GPU shows that no vendor's GPUs are all stalled any more."""
        now, gpus = self._gpus[name].seen_us, [self._gpus[one] for one in self.present() - {*paged}]
        for vendor in {gpu.vendor for gpu in gpus}:
            own = [gpu for gpu in gpus if gpu.vendor == vendor]
            is_back = any(gpu.is_up and now - gpu.since_us >= _RETURN_US for gpu in own)
            if not (is_back or all(gpu.is_up for gpu in own)):
                return False
        return self._gpus[name].is_up
