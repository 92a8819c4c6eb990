"""A hundred nodes through a consumer group into InfluxDB, while the group and the broker change."""

import random
import signal

import pytest

from tests.support.broker import KafkaBroker
from tests.support.fleet import Fleet, fresh
from tests.support.servers import unique_name
from tests.support.status import figures
from tests.support.waiting import eventually
from tests.system import fleet_chaos

HOSTS = [f"n{number}" for number in range(100)]
RULES = [
    {"name": "silent", "absent": "30s"},
    {"name": "straggler", "field": "sm_clock_mhz", "outlier": "15%", "for": "2s"},
]


class Nodes:
    def __init__(self, fleet):
        self.sent, self._fleet, self._dice = {}, fleet, random.Random(1)

    def poll(self, hosts=HOSTS):
        """GPU 3 of n7 is slow."""
        dice = self._dice
        records = [
            fresh(
                host,
                gpu,
                power_watts=dice.random() * 700,
                pcie_replays=dice.getrandbits(62),
                sm_clock_mhz=1200 if (host, gpu) == ("n7", 3) else dice.randint(1900, 1980),
            )
            for host in hosts
            for gpu in range(8)
        ]
        self._fleet.send(records)
        self.sent |= {(r.tags["host"], r.tags["id"], r.time_us): r.values for r in records}

    def poll_until(self, condition):
        """As fast as the group takes them."""

        def step():
            if len(self.sent) - self._fleet.committed() < 8000:
                self.poll()
            return condition()

        eventually(step, patience=120)


def test_one_consumer_is_killed_and_one_added(kafka, influxd, tmp_path):
    database = unique_name()
    influx = {"type": "influxdb", "url": influxd.url, "database": database}
    pipeline = {
        "transforms": [{"type": "rate"}, {"type": "threshold", "rules": RULES}],
        "sinks": [influx, {"type": "stdout", "records": "alert"}],
    }

    def has_written(copy, count=5000):
        return lambda: figures(copy.socket).get("influxdb", {}).get("records_written", 0) > count

    with Fleet(kafka, tmp_path) as fleet:
        nodes, first, second = Nodes(fleet), fleet.start(**pipeline), fleet.start(**pipeline)
        fleet.wait_until_reading(first, second)
        nodes.poll_until(lambda: has_written(first)() and fleet.records("alert"))
        nodes.poll()
        victim = first if first.records("alert") else second
        victim.stop(signal.SIGKILL)
        nodes.poll()
        nodes.poll_until(has_written(fleet.start(**pipeline)))
        eventually(lambda: fleet.committed() == len(nodes.sent))
        alerts = fleet.records("alert")
    rows = influxd.query(
        "SELECT host, id, power_watts, pcie_replays, sm_clock_mhz FROM gpu", database
    )
    assert {(row.pop("host"), row.pop("id"), row.pop("time")): row for row in rows} == nodes.sent
    assert len(rows) == len(nodes.sent)
    assert {(a["tags"]["host"], a["tags"]["id"], a["values"]["state"]) for a in alerts} == {
        ("n7", "GPU-3", "firing")
    }
    assert len({one["values"]["alert_id"] for one in alerts}) == 1


def test_an_outage_of_the_broker_is_no_hosts_silence(tmp_path):
    (folder := tmp_path / "kafka").mkdir()
    with KafkaBroker(folder) as kafka, Fleet(kafka, tmp_path) as fleet:
        rule = {"name": "silent", "absent": "10s"}
        copy = fleet.start(transforms=[{"type": "threshold", "rules": [rule]}])
        fleet.wait_until_reading(copy)
        (nodes := Nodes(fleet)).poll(HOSTS[:8])
        copy.wait_for(lambda: fleet.committed() == 64)
        kafka.stop()
        copy.wait_for_log("no broker answers")
        kafka.start()
        fleet.wait_until_reading(copy)

        def silent():
            nodes.poll(HOSTS[1:8])
            return [a["tags"]["id"] for a in copy.records("alert") if a["tags"]["rule"] == "silent"]

        assert copy.wait_for(silent) == ["n0"]
        assert copy.stop() == 0


@pytest.mark.timeout(600)
def test_a_short_round_of_chaos_around_three_brokers(tmp_path):
    kinds = ["kill_copy", "add_partitions", "leaderless_partition", "reinstall_host", "new_topic"]
    fleet_chaos.run(tmp_path, [*kinds, "store_down", "freeze_broker"], seed=1)
