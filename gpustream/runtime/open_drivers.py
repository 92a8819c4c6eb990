"""Gives the parts of the agent access to the GPU drivers, which open only once the run begins."""

from gpustream.watch.engine import Engine
from gpustream.watch.pool import EnginePool


class OpenDrivers:
    """This behaves as if there were no GPUs until the agent has set `pool`."""

    def __init__(self) -> None:
        self.pool: EnginePool | None = None

    @property
    def are_released(self) -> bool:
        """This is true while an operator has taken the GPUs with `gpustream release`."""
        return bool(self.pool and self.pool.is_released)

    def engines(self) -> list[Engine]:
        """Return the engine of each open driver."""
        return self.pool.engines() if self.pool else []

    def gpus(self) -> list[dict[str, str]]:
        """Return the tags of each GPU that an open driver lists."""
        return self.pool.gpus() if self.pool else []
