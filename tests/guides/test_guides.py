"""Follows the guides that need no cluster. tests/system follows those for Slurm and Kubernetes."""

import json
import re

import pytest
import yaml

from tests.guides.walkthrough import GUIDES, Walkthrough, blocks_of
from tests.standins.nvml import address
from tests.support import prerequisites
from tests.support.receiver import Receiver
from tests.support.servers import Alertmanager, free_port
from tests.support.waiting import eventually


def loopback():
    return f"127.0.0.1:{free_port()}"


def last_message(slack):
    return slack.bodies[-1]["text"] if slack.bodies else ""


def test_from_install_to_a_first_page(tmp_path, nvml, receiver):
    def notifications():
        alerts = [alert for body in pager.bodies for alert in body["alerts"]]
        return [(alert["labels"]["alertname"], alert["status"]) for alert in alerts]

    nvml.healthy()
    (tmp_path / "kern.log").touch()
    with Receiver() as pager, Alertmanager(tmp_path, pager.url) as alertmanager:
        replacements = {
            "/etc/gpustream": tmp_path / "etc",
            "/dev/kmsg": tmp_path / "kern.log",
            "/var/lib/gpustream": tmp_path / "lib",
            "127.0.0.1:9401": loopback(),
            "http://alertmanager:9093": alertmanager.url,
            "hooks.slack.com": receiver.url.removeprefix("http://"),
        }
        received = {"slack": lambda: last_message(receiver)}
        variables = {"SLACK_WEBHOOK": receiver.url}
        with Walkthrough("first-page.md", tmp_path, replacements, received, variables) as guide:
            guide.follow(until="4. Install the service")
            guide.interrupt()
            guide.follow(until="6. Start the agent")
            guide.start("gpustream run /etc/gpustream/node.yaml")
            guide.follow(until="8. End the drill")
            assert eventually(notifications) == [("drill", "firing")]
            guide.follow()
            eventually(lambda: notifications()[-1] == ("drill", "resolved"))


def test_being_on_call(tmp_path, nvml, receiver, start):
    nvml.healthy()
    (log := tmp_path / "kern.log").touch()
    agent = start(
        name="node",
        host="node7",
        sources=[{"type": "nvml"}, {"type": "kernel_log", "path": log}],
        transforms=[{"type": "health"}],
        sinks=[{"type": "stdout"}, {"type": "webhook", "format": "slack", "url": receiver.url}],
    )
    agent.wait_for_samples(3)
    log.write_text(
        f"NVRM: Xid (PCI:{address(1)[:-2]}): 48, pid=4127, name=python, "
        "An uncorrectable double bit error (DBE) has been detected on GPU.\n"
    )
    with Walkthrough(
        "on-call.md", tmp_path, received={"slack": lambda: last_message(receiver)}
    ) as guide:
        guide.follow()


def test_watching_a_whole_cluster(tmp_path, serve, start, receiver, monkeypatch):
    tokens = {"GPUSTREAM_AGENT_TOKEN": "a" * 48, "GPUSTREAM_TOKEN": "u" * 48}
    server = serve(
        agent_token=tokens["GPUSTREAM_AGENT_TOKEN"], user_token=tokens["GPUSTREAM_TOKEN"]
    )
    variables = tokens | {"GPUSTREAM_SERVER": server.url, "SLACK_WEBHOOK": receiver.url}
    with Walkthrough(
        "cluster.md", tmp_path, {"http://head:9410": server.url}, variables=variables
    ) as guide:
        guide.follow(until="4. Ask it")
        monkeypatch.setenv("GPUSTREAM_AGENT_TOKEN", tokens["GPUSTREAM_AGENT_TOKEN"])
        [sink] = next(tmp_path.rglob("server-sink.yaml")).read_text().splitlines()[1:]
        sources = [{"type": "simulated", "faults": [{"at": "1s", "xid": 79}]}]
        start(
            host="node7",
            sources=sources,
            transforms=[{"type": "health"}],
            sinks=yaml.safe_load(sink),
        )
        guide.follow()


def test_writing_a_kafka_consumer(tmp_path, kafka):
    def sampled_gpus():
        records = (json.loads(message.value()) for message in kafka.messages(topic))
        return {each["tags"].get("index") for each in records if each["kind"] == "sample"}

    topic = kafka.create_topic()
    replacements = {"gpu.telemetry": topic, "kafka:9092": kafka.address}
    variables = {"KAFKA_BROKERS": kafka.address}
    with Walkthrough("kafka-consumer.md", tmp_path, replacements, variables=variables) as guide:
        guide.follow(until="4. Load samples into DuckDB or pandas")
        # The alert that the consumer has printed overtakes the samples, which are read only once.
        eventually(lambda: sampled_gpus() >= {"0", "1"})
        guide.follow()


def test_migrating(tmp_path, nvml):
    prerequisites.program("curl")
    nvml.healthy()
    replacements = {"127.0.0.1:9401": loopback(), "127.0.0.1:50052": loopback()}
    exporter = loopback()
    replacements |= {"-a :9400": f"-a {exporter}", "127.0.0.1:9400": exporter}
    (tmp_path / "kern.log").touch()
    replacements["/dev/kmsg"] = tmp_path / "kern.log"
    port = free_port()
    replacements |= {"port 5001": f"port {port}", "127.0.0.1:5001": f"127.0.0.1:{port}"}
    with Walkthrough("migrating.md", tmp_path, replacements) as guide:
        guide.follow(until="3. Add alerts")
        guide.interrupt()
        guide.follow()


@pytest.mark.parametrize("page", sorted(GUIDES.glob("*.md")), ids=lambda page: page.stem)
def test_a_test_follows_each_guide_and_every_block_is_run_or_marked(page):
    assert any(block.kind == "console" for block in blocks_of(page.read_text()))
    tests = "".join(path.read_text() for path in prerequisites.ROOT.glob("tests/*/test_*.py"))
    assert page.name in re.findall(r'Walkthrough\(\s*"([^"]+)"', tests)


@pytest.mark.parametrize(
    "markdown",
    [
        "```sh\nreboot\n```\n",
        "```console\noutput with no command\n```\n",
        "<!-- not run -->\n```sh\nreboot\n```\n",
        "<!-- repeet -->\n```console\n$ true\n```\n",
        "- A step:\n  ```sh\n  reboot\n  ```\n",
    ],
)
def test_a_block_that_is_neither_run_nor_marked_is_refused(markdown):
    with pytest.raises(ValueError, match="neither run nor marked"):
        blocks_of(markdown)


@pytest.mark.parametrize(
    ("console", "until", "complaint"),
    [
        ("$ echo 2 GPUs\n3 GPUs\n", None, "The real output is:\n2 GPUs"),
        ("$ false\n", None, "has exited with 1"),
        ("$ true\n", "Step", "has not followed the guide to its end"),
    ],
)
def test_a_guide_that_is_wrong_or_unfinished_fails(
    console, until, complaint, tmp_path, monkeypatch
):
    monkeypatch.setattr("tests.guides.walkthrough._IS_UPDATING", False)
    (page := tmp_path / "guide.md").write_text(f"# Step\n```console\n{console}```\n")
    with pytest.raises(AssertionError, match=complaint), Walkthrough(page, tmp_path) as guide:
        guide.follow(until)
