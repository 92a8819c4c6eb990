"""Does the `replay` case's work as a user's own script would, with `json` and `Point`.

The arguments are the recording, the output file, and the names of the counters.
"""

import json
import sys
from pathlib import Path

from influxdb_client import Point


def replay(recording, output, counters):
    """Write each record as line protocol, with the rate of each counter added."""
    last = {}
    for line in recording:
        record = json.loads(line)
        gpu, now, values = record["tags"]["id"], record["time_us"], record["values"]
        if gpu in last:
            then, before = last[gpu]
            for name in counters:
                values[f"{name}_rate"] = (values[name] - before[name]) * 1e6 / (now - then)
        last[gpu] = now, values
        point = Point("gpu").time(now * 1000)
        for key, text in record["tags"].items():
            point.tag(key, text)
        for name, value in values.items():
            point.field(name, value)
        output.write(point.to_line_protocol() + "\n")


with Path(sys.argv[1]).open() as recording, Path(sys.argv[2]).open("w") as output:
    replay(recording, output, sys.argv[3:])
