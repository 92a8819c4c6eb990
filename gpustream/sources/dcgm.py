"""The `dcgm` source: a running nv-hostengine."""

from pathlib import Path
from typing import Any

from gpustream.records import Record
from gpustream.sources.base import SourceContext
from gpustream.sources.gpu import Fields, GpuOptions, GpuSource

# NVML cannot be relied on for these, so DCGM reads them from the kernel log.
_FROM_THE_LOG = ("79", "119", "120")


class DcgmOptions(GpuOptions):
    fields: Fields = ("default", "switches")
    address: str | None = None
    bindings: Path | None = None
    required: bool | None = False


class DcgmSource(GpuSource):
    options: DcgmOptions
    driver = "dcgm"
    has_dcgms_fields = True

    def driver_options(self) -> dict[str, Any]:
        folder = self.options.bindings
        return {"address": self.options.address, "bindings": folder and str(folder)}

    async def open(self, context: SourceContext) -> None:
        await super().open(context)
        self._pool = context.engines

    def _own(self, records: list[Record]) -> list[Record]:
        """DCGM has its Xids from NVML, which tells an `nvml` source sooner and with more."""
        nvml = [engine for engine in self._pool.engines() if engine.driver == "nvml"]
        return [
            record
            for record in records
            if record.tags.get("event") != "xid"
            or record.tags["code"] in _FROM_THE_LOG
            or not any(engine.hears(record.tags["id"]) for engine in nvml)
        ]
