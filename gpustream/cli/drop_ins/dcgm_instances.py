"""Checks, before `dcgm-exporter -d i` starts, that there is an instance to serve."""

import anyio

from gpustream.errors import DriverUnavailable, GpustreamError
from gpustream.formats.prometheus.counters import INSTANCE_FIELD
from gpustream.records import SLICES
from gpustream.watch.gpus import connect

_SAMPLE_WAIT_SECONDS = 5.0


def require_an_instance(driver: str) -> None:
    """Raise GpustreamError if every GPU answers, and none has a MIG instance or a partition."""
    if anyio.run(_surely_has_no_instance, driver):
        raise GpustreamError(
            "-d i serves only MIG instances and partitions, and no GPU here has any; "
            "-d f serves the instances of a GPU that has them, and otherwise the GPU itself"
        )


async def _surely_has_no_instance(driver: str) -> bool:
    """Return whether every GPU answers in time, and none has a MIG instance or a partition."""
    try:
        async with connect(driver) as gpus, gpus.watch([INSTANCE_FIELD]) as watch:
            with anyio.move_on_after(_SAMPLE_WAIT_SECONDS):
                while len(watch.latest()) < len(gpus.devices):
                    watch.since_last_call()
                    await watch.wait_new()
                return all(
                    sample.values["up"] and sample.tags["entity"] not in SLICES
                    for sample in watch.latest()
                )
    except DriverUnavailable:  # The pipeline will say why, as it does without -d i.
        return False
    return False
