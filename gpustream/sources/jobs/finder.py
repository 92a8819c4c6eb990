"""What a way of finding jobs does."""

from abc import ABC, abstractmethod
from typing import ClassVar

import msgspec

from gpustream.jobs.job_events import Origin


class FoundJob(msgspec.Struct, omit_defaults=True):
    """It is stored as the source's position, so a name here is part of the format."""

    about: dict[str, str]
    devices: list[str]
    cgroup: str | None = None
    """A folder that is there for as long as the job is."""
    is_only_a_step: bool = False
    """Whether Slurm keeps that folder only while a step runs here, and may make it again."""
    misses: int = 0
    seen_us: int = 0


class Finder(ABC):
    origin: ClassVar[Origin]

    @abstractmethod
    async def look(self) -> dict[str, FoundJob] | None:
        """The jobs of now by their ids; None if that cannot be told. May raise GpustreamError."""

    async def close(self) -> None:  # noqa: B027 - not every finder has to
        pass
