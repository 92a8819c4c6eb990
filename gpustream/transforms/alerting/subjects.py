"""What is remembered of one series. All of it is stored, so a name here is part of the format."""

from typing import Literal

import msgspec

from gpustream.records import Value

Until = Literal["recovered", "quiet", "reset"]


class Track(msgspec.Struct, omit_defaults=True, gc=False):
    """What one rule has seen of a field, or of one code."""

    time_us: int = -1
    value: int | float = 0
    since_us: int | None = None
    """When the condition began to hold."""
    limit: int | float | None = None
    """The last value of a limit that is a field."""
    applies: bool = False
    """Whether the rule's `when` held, the last time that could be told."""
    is_told: bool = False
    """Whether that could ever be told."""
    low: int | float | None = None
    """Until then, the least of the field that stands in, since the condition began to hold."""
    repeats: int = 0
    compared_us: int = 0
    """When it was last compared with its peers."""
    growth: list[tuple[int, int | float]] | None = None


class Alert(msgspec.Struct, omit_defaults=True, gc=False):
    tags: dict[str, str]
    values: dict[str, Value]
    until: Until
    last_us: int
    """When it last happened, or was last seen to hold."""
    unless: tuple[str, ...] = ()
    fired_us: int | None = None
    """None while another alert speaks for it."""
    count: int | float | None = None
    due_us: int = 0
    """When it goes quiet, or stops waiting for a sample before it fires."""
    queued_us: int = 0
    """The time of its entry among the deadlines."""
    gap_us: int = 0
    """Between the last two samples that showed it."""

    def names(self) -> set[str]:
        """By which `unless` can refer to it."""
        rule = self.tags["rule"]
        return {rule, f"{rule}/{self.tags.get('code', '')}"}


class Subject(msgspec.Struct, omit_defaults=True):
    tags: dict[str, str] = {}
    is_sampled: bool = False
    is_down: bool = False
    tracks: dict[str, Track] = {}
    alerts: dict[str, Alert] = {}
    past: dict[str, tuple[int, int]] = {}
    """By alert: how often it has fired, and the time of its last record."""
    energy: tuple[int, float] | None = None
    reset_us: int = 0
    """When the driver last reset it."""
    seen: tuple[int, int] | None = None
    """Of a GPU's part: the time of its last sample, and the usual time between two."""
    missed_us: int = 0
    """When that was first found to be overdue."""
    calm_us: int = 0
    """Its last sample, if that was within every plain limit. This stands in for their tracks."""

    def shift(self, step_us: int) -> None:
        for track in self.tracks.values():
            if track.time_us >= 0:
                track.time_us = max(0, track.time_us + step_us)
            track.compared_us += step_us if track.compared_us else 0
            if track.since_us is not None:
                track.since_us += step_us
            track.growth = [(at + step_us, amount) for at, amount in track.growth or ()] or None
        for alert in self.alerts.values():
            alert.last_us += step_us
            alert.due_us += step_us if alert.due_us else 0
        self.past = {key: (times, at + step_us) for key, (times, at) in self.past.items()}
        self.energy = self.energy and (self.energy[0] + step_us, self.energy[1])
        self.reset_us += step_us if self.reset_us else 0
        self.calm_us += step_us if self.calm_us else 0
        self.seen, self.missed_us = self.seen and (self.seen[0] + step_us, self.seen[1]), 0
