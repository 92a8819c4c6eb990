"""`validate --connect`, `schema`, `completion` and JSON logs."""

import json
import os
import socket
import subprocess

import jsonschema
import pytest
import yaml

from tests.support import broker
from tests.support.agent import GPUSTREAM, gpustream, json_lines, write_pipeline
from tests.support.prerequisites import ROOT
from tests.support.servers import Alertmanager, free_port, unique_name


def trials(folder, sources, sinks, **more):
    path = write_pipeline(folder, sources=sources, sinks=sinks, **more)
    done = gpustream("validate", "--connect", "--json", path)
    verdict, *results = json_lines(done.stdout)
    assert verdict == {"file": str(path), "valid": True, "problems": []}
    found = {result["name"]: result for result in results}
    assert done.returncode == (0 if all(result["works"] for result in found.values()) else 1)
    return found


def test_what_works_is_left_untouched(tmp_path, nvml, kafka, influxd, victoria_metrics, receiver):
    topic, database = kafka.create_topic(), unique_name()
    (tmp_path / "am").mkdir()
    with Alertmanager(tmp_path / "am", receiver.url) as alertmanager:
        sinks = [
            {"type": "kafka", "brokers": kafka.address, "topic": topic},
            {"type": "influxdb", "url": influxd.url, "database": database},
            {"type": "influxdb", "name": "v2", "url": victoria_metrics.url, "bucket": "b"},
            {"type": "alertmanager", "url": alertmanager.url},
            {"type": "webhook", "url": receiver.url},
            {"type": "prometheus", "listen": f"127.0.0.1:{free_port()}"},
            {"type": "file", "path": "new/out.jsonl"},
            {"type": "stdout"},
        ]
        found = trials(
            tmp_path, [{"type": "nvml"}], sinks, state_dir="state", transforms=[{"type": "health"}]
        )
        assert alertmanager.alerts() == []
    assert [result for result in found.values() if not result["works"]] == [] and len(found) == 10
    unproven = {name for name, result in found.items() if not result["is_proven"]}
    assert unproven == {"influxdb", "webhook"}
    assert found["nvml"]["detail"] == "found 3 GPUs"
    assert database not in str(influxd.query("SHOW DATABASES"))
    assert kafka.messages(topic) == receiver.requests == []
    assert not (tmp_path / "new").exists() and not (tmp_path / "state").exists()


def test_each_failure_says_what_to_fix(tmp_path, kafka, influxd):
    sasl = {"username": broker.USER, "password": "not-the-word"}
    nobody = f"127.0.0.1:{free_port()}"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        sinks = {
            "does not exist": {"type": "kafka", "brokers": kafka.address, "topic": "none"},
            "uthentication failed": {
                "type": "kafka",
                "brokers": kafka.addresses["SASL"],
                "topic": "t",
                "sasl": sasl,
            },
            "before 1.8 needs `database`": {"type": "influxdb", "url": influxd.url, "bucket": "b"},
            "database not found": {
                "type": "influxdb",
                "url": influxd.url,
                "database": "none",
                "create_database": False,
            },
            "onnection refused": {"type": "webhook", "url": f"http://{nobody}"},
            "or choose another": {
                "type": "prometheus",
                "listen": f"127.0.0.1:{taken.getsockname()[1]}",
            },
        }
        source = {"type": "kafka", "name": "source", "brokers": kafka.address, "topic": "none"}
        found = trials(tmp_path, [source], [sink | {"name": said} for said, sink in sinks.items()])
    for said in sinks:
        assert not found[said]["works"] and said in found[said]["detail"]
    assert "does not exist" in found["source"]["detail"] and "not-the-word" not in str(found)


@pytest.fixture(scope="module")
def checker():
    schema = json.loads(gpustream("schema").stdout)
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_the_schema_takes_every_example(checker):
    paths = list(ROOT.glob("pipelines/*.yaml"))
    assert paths
    for path in paths:
        checker.validate(yaml.safe_load(path.read_text()))


@pytest.mark.parametrize(
    "text",
    [
        "{sources: [{type: auto, intervall: 1s}]}",
        "{sources: [{type: auto, interval: 5}]}",
        "{sources: [{type: replay}]}",
        "{sources: [{type: auto}], sinks: [{type: stdout, format: xml}]}",
        "{sources: [{type: auto}], sinks: [{type: stdout, transforms: [{type: aggregate}]}]}",
        "{sources: [{type: auto}], sink: []}",
    ],
)
def test_the_schema_finds_mistakes(checker, text):
    assert not checker.is_valid(yaml.safe_load(text))


def test_bash_completes():
    script = """eval "$(gpustream completion bash)"
        COMP_WORDS=(gpustream validate --co) COMP_CWORD=2
        _gpustream_completion gpustream; echo "${COMPREPLY[@]}" """
    path = {"PATH": f"{os.path.dirname(GPUSTREAM)}:{os.environ['PATH']}"}  # noqa: PTH120
    done = subprocess.run(["bash", "-c", script], env=os.environ | path, capture_output=True)
    assert done.stdout == b"--connect\n"


@pytest.mark.parametrize(
    ("source", "status", "level"),
    [
        ({"type": "auto", "x\n": 1}, 2, "error"),
        ({"type": "amdsmi"}, 1, "error"),
        ({"type": "simulated"}, 0, "warning"),
    ],
)
def test_every_line_of_a_json_log_is_json(tmp_path, source, status, level):
    sink = {
        "type": "influxdb",
        "url": f"http://127.0.0.1:{free_port()}",
        "database": "d",
        "records": "job",
    }
    path = write_pipeline(
        tmp_path, sources=[source, {"type": "kernel_log", "path": "no\nne"}], sinks=[sink]
    )
    done = gpustream("run", "--log-format=json", "--for=200ms", path)
    lines = json_lines(done.stderr)
    assert done.returncode == status and level in [line["level"] for line in lines]
    assert all(line.keys() == {"time", "level", "message"} for line in lines)


def test_a_bad_file_as_json(tmp_path):
    done = gpustream("validate", "--json", write_pipeline(tmp_path, sources=[{"type": "nvmll"}]))
    [verdict] = json_lines(done.stdout)
    assert (done.returncode, verdict["valid"], len(verdict["problems"])) == (2, False, 2)
