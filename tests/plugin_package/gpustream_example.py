"""A source, a transform and a sink from another package."""

import time
from pathlib import Path

import anyio

from gpustream import plugin


class RoomOptions(plugin.SourceOptions):
    celsius: tuple[float, ...]
    interval: plugin.Duration = 0.01


class Room(plugin.Source):
    """Reports each of the given temperatures in turn, and ends."""

    options: RoomOptions

    def fields(self):
        return {"room_celsius"}

    async def open(self, context):
        self._tags = {"host": context.host, "entity": "node", "id": context.host}
        self._to_come = list(self.options.celsius)

    async def read(self):
        if not self._to_come:
            return None
        await anyio.sleep(self.options.interval)
        values = {"room_celsius": self._to_come.pop(0)}
        return plugin.Batch([plugin.Record("sample", time.time_ns() // 1000, self._tags, values)])


class FahrenheitOptions(plugin.TransformOptions):
    field: plugin.FieldName


class Fahrenheit(plugin.Transform):
    options: FahrenheitOptions

    def check(self, check):
        check.require_field(self.options.field, "field")

    def fields(self, incoming):
        return incoming | {"fahrenheit"}

    def process(self, records):
        return [self._convert(record) for record in records]

    def _convert(self, record):
        if self.options.field not in record.values:
            return record
        degrees = record.values[self.options.field] * 9 / 5 + 32
        return record.with_values(record.values | {"fahrenheit": degrees})


class TallyOptions(plugin.SinkOptions):
    path: Path


class Tally(plugin.Sink):
    """Notes the kind of each record."""

    options: TallyOptions

    async def write(self, records):
        async with await anyio.open_file(self.options.path, "a") as file:
            await file.writelines(f"{record.kind}\n" for record in records)
