"""The `dcgm` source: a running nv-hostengine."""

from pathlib import Path
from typing import Any

from gpustream.records import Record
from gpustream.sources.base import SourceContext, services_of
from gpustream.sources.gpu import Fields, GpuOptions, GpuSource
from gpustream.watch.engine import Engine

# NVML cannot be relied on for these, so DCGM reads them from the kernel log.
_FROM_THE_LOG = ("79", "119", "120")


class DcgmOptions(GpuOptions):
    fields: Fields = ("default", "switches")
    address: str | None = None
    """The host engine's, or the absolute path of its socket. Default: `$GPUSTREAM_DCGM_ADDRESS`,
    else `127.0.0.1:5555`."""
    bindings: Path | None = None
    """The folder of `dcgm_agent.py`. Default: where DCGM's packages put it, then `PYTHONPATH`."""
    required: bool | None = False
    """Whether its failure ends the run."""


class DcgmSource(GpuSource):
    options: DcgmOptions
    driver = "dcgm"
    has_dcgms_fields = True

    def driver_options(self) -> dict[str, Any]:
        folder = self.options.bindings
        return {"address": self.options.address, "bindings": folder and str(folder)}

    async def open(self, context: SourceContext) -> None:
        await super().open(context)
        self._pool = services_of(context).engines

    def _own(self, records: list[Record]) -> list[Record]:
        nvml = [engine for engine in self._pool.engines() if engine.driver == "nvml"]
        return [record for record in records if not any(_has(one, record) for one in nvml)]


def _has(nvml: Engine, record: Record) -> bool:
    """DCGM has these from NVML, which tells its own source sooner and with more."""
    tags = record.tags
    if record.kind == "sample":
        return tags["entity"] == "gpu" and len(record.values) == 1 and nvml.watches(tags["id"])
    return tags["event"] == "xid" and tags["code"] not in _FROM_THE_LOG and nvml.hears(tags["id"])
