"""Does the `rules` case's work as a user's own script would, with `json` and `Point`.

The arguments are the broker, the topic, InfluxDB's URL, and the counters and limits as JSON.
"""

import asyncio
import json
import sys

from aiokafka import AIOKafkaConsumer
from influxdb_client import Point
from influxdb_client.client.influxdb_client_async import InfluxDBClientAsync


async def relay(broker, topic, url, counters, limits):
    last, firing = {}, set()
    consumer = AIOKafkaConsumer(
        topic, bootstrap_servers=broker, group_id=url, auto_offset_reset="earliest"
    )
    async with consumer, InfluxDBClientAsync(url, token="t", org="o") as influx:
        while True:
            points = []
            for messages in (await consumer.getmany(timeout_ms=100, max_records=2000)).values():
                for message in messages:
                    record = json.loads(message.value)
                    gpu, now, values = record["tags"]["id"], record["time_us"], record["values"]
                    if gpu in last:
                        then, before = last[gpu]
                        for name in counters:
                            values[f"{name}_rate"] = (
                                (values[name] - before[name]) * 1e6 / (now - then)
                            )
                    last[gpu] = now, values
                    for name, limit in limits.items():
                        if values[name] <= limit:
                            firing.discard((gpu, name))
                        elif (gpu, name) not in firing:
                            firing.add((gpu, name))
                            print(gpu, name, values[name])
                    point = Point("gpu").time(now * 1000)
                    for key, text in record["tags"].items():
                        point.tag(key, text)
                    for name, value in values.items():
                        point.field(name, value)
                    points.append(point)
            if points:
                await influx.write_api().write("b", record=points)


asyncio.run(relay(*sys.argv[1:4], **json.loads(sys.argv[4])))
