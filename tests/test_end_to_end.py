"""From the vendors' bindings to real servers, through the real command."""

import json

from gpustream.fields.catalog import CATALOG
from tests.support.agent import gpustream, json_lines, write_pipeline
from tests.support.servers import unique_name

RULES = {
    "type": "threshold",
    "rules": [
        {"name": "hot", "field": "temperature_celsius", "above": 85, "clear": 80, "for": "200ms"},
        {"name": "ecc", "field": "ecc_uncorrectable_errors", "increase": 1, "within": "500ms"},
    ],
}


def start_node(start, influxd, kafka):
    database, topic = unique_name(), kafka.create_topic(partitions=3)
    patience = {"timeout": "3s"}

    def launch():
        return start(
            host="n1",
            tags={"cluster": "lab, west"},
            sources=[{"type": "auto", "interval": "100ms"}],
            transforms=[{"type": "rate"}, RULES],
            sinks=[
                {"type": "stdout"},
                {"type": "influxdb", "url": influxd.url, "database": database, **patience},
                {"type": "kafka", "brokers": [kafka.address], "topic": topic, **patience},
            ],
        )

    def compare(agent):
        """Both servers hold what stdout showed, Kafka in order once repeats are dropped."""
        messages = dict.fromkeys(message.value() for message in kafka.messages(topic))
        in_kafka = [json.loads(message) for message in messages]
        for kind, measurement in (("sample", "gpu"), ("alert", "gpu_alert")):
            shown = agent.records(kind)
            assert [record for record in in_kafka if record["kind"] == kind] == shown
            rows = [{"time": r["time_us"], **r["tags"], **r["values"]} for r in shown]
            stored = influxd.query(f"SELECT * FROM {measurement}", database)
            assert sorted(stored, key=_identity) == sorted(rows, key=_identity)

    return launch, compare


def _identity(row):
    return row["time"], row["id"], row.get("rule")


def states(agent):
    return [(a["tags"]["rule"], a["values"]["state"]) for a in agent.records("alert")]


def test_samples_and_alerts_reach_both_servers(nvml, amd, influxd, kafka, start, tmp_path):
    amd.add().mi300()
    nvml.node.vary.value = 1
    launch, compare = start_node(start, influxd, kafka)
    agent = launch()
    agent.wait_for_samples(8)
    nvml.gpus[1].temperature.value = 90
    agent.wait_for(lambda: states(agent) == [("hot", "firing")])
    nvml.gpus[1].temperature.value = 60
    agent.wait_for(lambda: ("hot", "resolved") in states(agent))
    nvml.gpus[2].field(4).value += 1
    agent.wait_for(lambda: ("ecc", "resolved") in states(agent))
    agent.wait_for_samples(8)
    assert agent.stop() == 0
    compare(agent)

    samples = agent.records("sample")
    assert {sample["tags"]["vendor"] for sample in samples} == {"nvidia", "amd"}
    rates = sorted(s["values"].get("energy_joules_rate", 0) for s in samples)
    assert 590 < rates[len(rates) * 2 // 3] < 610, "the stand-in draws 600 W"

    # A replay of the samples gives the alerts of the live run, but with no origin or last readings.
    replay = [{"type": "replay", "path": "stdout", "records": ["sample"]}]
    alerts_only = [{"type": "stdout", "records": ["alert"]}]
    pipeline = write_pipeline(tmp_path, sources=replay, transforms=[RULES], sinks=alerts_only)
    live = agent.records("alert")
    assert {alert["values"].pop("origin") for alert in live} == {"pipeline"}
    for alert in live:
        alert["values"] = {k: v for k, v in alert["values"].items() if k not in CATALOG}
    assert json_lines(gpustream("run", pipeline).stdout) == live


def test_servers_that_are_down_at_the_start_or_fail_later_catch_up(nvml, influxd, kafka, start):
    launch, compare = start_node(start, influxd, kafka)
    servers = {"influxdb": influxd, "kafka": kafka}
    for server in servers.values():
        server.stop()
    try:
        agent = launch()
        for name in servers:
            agent.wait_for_log(f"WARNING {name}: ")
        nvml.gpus[0].temperature.value = 90
        agent.wait_for(lambda: states(agent))
    finally:
        for server in servers.values():
            server.start()
    for name in servers:
        agent.wait_for_log(f"{name}: writing again")

    for server in servers.values():
        server.freeze()
    try:
        nvml.gpus[0].temperature.value = 60
        agent.wait_for_samples(150)
    finally:
        for server in servers.values():
            server.thaw()
    agent.wait_for_samples(30)
    assert agent.stop() == 0
    assert states(agent) == [("hot", "firing"), ("hot", "resolved")]
    assert len(agent.log.splitlines()) < 12, agent.log
    compare(agent)
