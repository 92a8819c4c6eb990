"""Implements the `dcgm` source, which reads a running nv-hostengine."""

from pathlib import Path
from typing import Any

from gpustream.records import Record
from gpustream.sources.base import SourceContext, services_of
from gpustream.sources.gpu import Fields, GpuOptions, GpuSource
from gpustream.watch.engine import Engine

# NVML cannot be relied on for these Xids, so DCGM reads them from the kernel log.
_FROM_THE_LOG = ("79", "119", "120")


class DcgmOptions(GpuOptions):
    """These are the options of the `dcgm` source."""

    fields: Fields = ("default", "switches")
    address: str | None = None
    """The host engine's address, or the absolute path of its socket. Default:
    `$GPUSTREAM_DCGM_ADDRESS`, else `127.0.0.1:5555`."""
    bindings: Path | None = None
    """The folder that holds `dcgm_agent.py`. Default: where DCGM's packages put it, then
    `PYTHONPATH`."""
    required: bool | None = False
    """Whether a failure of this source ends the run."""


class DcgmSource(GpuSource):
    """This polls DCGM, and leaves out what an `nvml` source in the pipeline already reports."""

    options: DcgmOptions
    driver = "dcgm"
    has_dcgms_fields = True

    def driver_options(self) -> dict[str, Any]:
        folder = self.options.bindings
        return {"address": self.options.address, "bindings": folder and str(folder)}

    async def open(self, context: SourceContext) -> None:
        await super().open(context)
        self._pool = services_of(context).engines

    def _without_duplicates(self, records: list[Record]) -> list[Record]:
        nvml = [engine for engine in self._pool.engines() if engine.driver == "nvml"]
        return [
            record
            for record in records
            if not any(_also_reports(engine, record) for engine in nvml)
        ]


def _also_reports(nvml: Engine, record: Record) -> bool:
    """Return whether the NVML engine reports the same thing as this record of DCGM's.

    That is so for a sample that holds only `up`, and for most Xids. DCGM gets those from NVML
    itself, so NVML's own report comes sooner and has more detail.
    """
    tags = record.tags
    if record.kind == "sample":
        return tags["entity"] == "gpu" and len(record.values) == 1 and nvml.watches(tags["id"])
    return (
        tags["event"] == "xid"
        and tags["code"] not in _FROM_THE_LOG
        and nvml.reports_events_of(tags["id"])
    )
