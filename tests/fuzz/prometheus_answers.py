"""A Prometheus server's answer, given to the `prometheus` source in place of its HTTP session."""

import asyncio
import contextlib
import json
from types import SimpleNamespace
from unittest import mock

from gpustream.errors import GpustreamError
from gpustream.sources.base import SourceContext
from gpustream.sources.prometheus import PrometheusOptions, PrometheusSource
from tests.fuzz.common import check_records

START = 1_780_000_000
GPU = {"gpu": "0", "UUID": "GPU-a", "Hostname": "n1", "pci_bus_id": "00000000:1A:00.0"}
SERIES = [
    GPU | {"__name__": "DCGM_FI_DEV_GPU_UTIL", "modelName": "H100", "device": "nvidia0"},
    GPU | {"__name__": "DCGM_FI_DEV_FB_USED", "GPU_I_ID": "3", "GPU_I_PROFILE": "1g.10gb"},
    GPU | {"__name__": "DCGM_FI_PROF_SM_ACTIVE"},
    GPU | {"__name__": "dcgm_total_energy_consumption"},
    {"__name__": "DCGM_FI_DEV_NVSWITCH_LINK_THROUGHPUT_TX", "nvswitch": "1", "nvlink": "2"},
    {"__name__": "power_usage", "gpu_index": "g0.1", "instance": "n1:5000"},
    {"__name__": "gpustream_power_watts", "host": "n1", "entity": "gpu", "id": "GPU-a"},
]


def seeds():
    for metric in SERIES:
        result = [{"metric": metric, "values": [[START + 1.5, "93"], [START + 2, "0.25"]]}]
        answer = {"data": {"resultType": "matrix", "result": result}, "warnings": ["partial"]}
        yield json.dumps(answer, indent=0).encode()


class Session:
    def __init__(self, answer):
        self._answer = answer

    @contextlib.asynccontextmanager
    async def post(self, *args, **options):
        yield SimpleNamespace(status=200, content=self)

    async def iter_any(self):
        yield self._answer

    async def close(self):
        pass


def check(data):
    records, _ = asyncio.run(read(data))
    check_records(records)


async def read(answer):
    source = PrometheusSource(PrometheusOptions(url="http://127.0.0.1:9090"))
    with (
        mock.patch("aiohttp.ClientSession", lambda **_: Session(answer)),
        mock.patch("aiohttp.TCPConnector", lambda **_: None),
        mock.patch.object(
            PrometheusOptions, "span_ms", lambda _: (START * 1000, START * 1000 + 9000)
        ),
    ):
        await source.open(SourceContext("n1"))
    records = []
    with contextlib.suppress(GpustreamError):
        while batch := await source.read():
            records += batch.records
    return records, source.figures()
