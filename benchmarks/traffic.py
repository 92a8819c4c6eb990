"""Makes a fleet's samples, writes them to Kafka as agents do, and counts them at a sink."""

import asyncio
import gzip
import logging
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiokafka import AIOKafkaProducer

from gpustream.fields.catalog import CATALOG, SETS
from gpustream.records import Record

PARTITIONS = 32
START_US = 1_766_635_200_000_000
_NUMBERS = [name for name in SETS["all"] if CATALOG[name].nature != "fact"]
FIELDS = list(dict.fromkeys(["up", *SETS["default"], *_NUMBERS]))[:40]
COUNTERS = [name for name in FIELDS if CATALOG[name].nature == "counter"]
_VARIANTS = 101

# aiokafka would log each retry while a new topic's partitions elect their leader.
logging.getLogger("aiokafka").setLevel(logging.ERROR)


def _variant(dice):
    """Return plausible values for one sample of a busy GPU."""
    values = {name: CATALOG[name].type(0) for name in FIELDS} | {"up": 1}
    used = dice.randrange(60_000, 80_000) << 20
    return values | {
        "gpu_util_percent": float(dice.randint(80, 100)),
        "memory_util_percent": float(dice.randint(30, 70)),
        "memory_used_bytes": used,
        "memory_free_bytes": (81_559 << 20) - used,
        "memory_total_bytes": 81_559 << 20,
        "power_watts": dice.randint(400_000, 690_000) / 1000,
        "power_limit_watts": 700.0,
        "temperature_celsius": float(dice.randint(55, 78)),
        "memory_temperature_celsius": float(dice.randint(60, 80)),
        "sm_clock_mhz": dice.randrange(1605, 1981, 15),
        "memory_clock_mhz": 2619,
        "pcie_link_width": 16,
        "pcie_link_max_width": 16,
    }


_VALUES = [_variant(random.Random(seed)) for seed in range(_VARIANTS)]


def sample(gpu, poll):
    """Return one GPU's sample at one poll. The same arguments always give the same record."""
    tags = {"host": f"node-{gpu // 8:05}", "entity": "gpu"}
    tags["id"] = f"GPU-{gpu:08x}-8f2a-4c11-9e37-{gpu * 0x9E3779B97F4A % 2**48:012x}"
    tags |= {"index": str(gpu % 8), "vendor": "nvidia", "model": "NVIDIA H100 80GB HBM3"}
    tags["pci"] = f"0000:{0x1A + gpu % 8:02x}:00.0"
    joules = (gpu * 7_919_003 + poll * 612_345 + 10**12) / 1000
    values = _VALUES[(gpu * 31 + poll * 17) % _VARIANTS] | {"energy_joules": joules}
    return Record("sample", START_US + poll * 1_000_000 + gpu % 8 * 131, tags, values)


def produce(kafka, gpus, polls, encode):
    """Fill a new topic with one zstd batch for each poll of each node, and return its name."""
    topic = kafka.create_topic(partitions=PARTITIONS)

    async def send():
        settings = {"bootstrap_servers": kafka.address, "compression_type": "zstd"}
        async with AIOKafkaProducer(**settings) as producer:
            await producer.partitions_for(topic)
            for poll in range(polls):
                for node in range(gpus // 8):
                    batch = producer.create_batch()
                    for record in (sample(gpu, poll) for gpu in range(8 * node, 8 * node + 8)):
                        key = record.tags["host"].encode()
                        batch.append(key=key, value=encode(record), timestamp=None)
                    await producer.send_batch(batch, topic, partition=node % PARTITIONS)

    asyncio.run(send())
    return topic


class Counter(ThreadingHTTPServer):
    """This accepts InfluxDB's writes far faster than InfluxDB, and keeps them to be checked."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies, self.lines = [], 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Ignore broken connections, since the client is killed at the end."""

    def check(self, gpus, polls, with_rates):
        """Assert that every point came once with all its fields. Compare one in a hundred fully."""
        seen = set()
        for body in self.bodies:
            for series, fields, time_ns in (row.rsplit(b" ", 2) for row in body.splitlines()):
                gpu = series.partition(b"id=GPU-")[2][:8]
                point = int(gpu, 16), (int(time_ns) // 1000 - START_US) // 1_000_000
                seen.add(point)
                rates = len(COUNTERS) if with_rates and point[1] else 0
                assert fields.count(b"=") == len(FIELDS) + rates, fields
                if len(seen) % 100 == 0:
                    pairs = (pair.split("=") for pair in fields.decode().split(","))
                    found = {name: float(text.rstrip("i")) for name, text in pairs}
                    assert found.items() >= sample(*point).values.items()
        assert len(seen) == self.lines == gpus * polls, (len(seen), self.lines)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        if "Content-Length" in self.headers:
            body = self.rfile.read(int(self.headers["Content-Length"]))
        else:
            body = b"".join(iter(self._chunk, b""))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        self.server.bodies.append(body)
        self.server.lines += body.rstrip(b"\n").count(b"\n") + bool(body)
        self.send_response(204)
        self.end_headers()

    def _chunk(self):
        return self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]

    def log_message(self, *_):
        pass
