"""Tests `gpustream test`."""

import re

import pytest

from tests.support.agent import gpustream, json_lines
from tests.support.logs import xid
from tests.support.prerequisites import ROOT
from tests.support.records import alert, sample, write_recording

PIPELINE = """
sources: [{type: auto, fields: [temperature_celsius]}]
transforms:
  - type: threshold
    rules: [{name: hot, field: temperature_celsius, above: 85, for: 1m}, {name: x, event: xid}]
sinks: [{type: file, path: touched}, {type: webhook, url: "${NOT_SET}"}]
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "node.yaml").write_text(PIPELINE)

    def run(test, *flags):
        (tmp_path / "test.yaml").write_text(f"pipeline: node.yaml\ntests: [{{name: t, {test}}}]")
        return gpustream("test", tmp_path / "test.yaml", *flags)

    yield run
    assert not (tmp_path / "touched").exists()


def test_the_default_rules_pass_their_tests():
    done = gpustream("test", ROOT / "pipelines/tests/health.yaml")
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert re.search(r"^\d\d tests, 0 failed$", done.stdout, re.M)


def test_the_manuals_example_passes(tmp_path):
    [text] = re.findall(
        r"^```text\n(pipeline: .*?)^```",
        (ROOT / "docs/reference/alerts.md").read_text(),
        re.M | re.S,
    )
    (tmp_path / "test.yaml").write_text(text.replace("errors", f"{ROOT}/pipelines/errors"))
    assert gpustream("test", tmp_path / "test.yaml").returncode == 0


def test_a_job_starts_on_the_gpus_that_the_test_names(run, tmp_path):
    jobs = PIPELINE.replace("transforms:", "transforms:\n  - {type: jobs, idle_for: 1m}")
    (tmp_path / "node.yaml").write_text(jobs.replace("temperature_celsius]", "default]"))
    inputs = [
        "{event: job_start, gpu: [1, 2], tags: {job_id: idle}}",
        "{event: job_start, gpu: 0, tags: {job_id: busy}}",
        "{to: 3m, gpu: 0, values: {gpu_util_percent: 90}}",
        "{to: 3m, gpu: [1, 2], values: {gpu_util_percent: 0}}",
        "{at: 2m, event: job_stop, tags: {job_id: idle}}",
    ]
    expect = "[{rule: job_idle, at: 61s}, {state: resolved, reason: expired, at: 2m}]"
    done = run(f"input: [{', '.join(inputs)}], expect: {expect}")
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_failure_prints_a_diff(run):
    test = "input: [{to: 2m, values: {temperature_celsius: 90}}], expect: [{rule: hot, at: 30s}]"
    done = run(test)
    assert done.returncode == 1
    assert "- {rule: hot, state: firing, at: 30s}\n" in done.stdout
    assert "+ {rule: hot, state: firing, gpu: 0, severity: warning, at: 1m}  # " in done.stdout
    [report] = json_lines(run(test, "--json").stdout)
    assert (report["passed"], len(report["missing"]), len(report["unexpected"])) == (False, 1, 1)


def test_files_as_input_and_expectations_in_any_order(run, tmp_path):
    hot = [sample(t, temperature_celsius=90.0) for t in (0, 60)]
    write_recording(tmp_path / "r.jsonl", [*hot, alert(60)])
    (tmp_path / "log").write_text(f"[ 50.0] {xid(48)}\n[ 70.0] {xid(63)}\n")
    expect = "[{rule: x}, {code: 48, at: 5s}, {rule: hot, at: 1m}]"
    done = run(f"input: [{{recording: r.jsonl}}, {{log_file: log, at: 5s}}], expect: {expect}")
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("test", "status", "said"),
    [
        ("input: [{log: 'NVRM: Xid 79'}], expect: []", 1, "no fault is recognised"),
        ("input: [{values: {power_watts: 1}}], expect: []", 1, "no source of the pipeline watches"),
        ("input: [{event: xid, code: 48}]", 2, "expect: is required"),
        ("input: [{at: 5, event: xid}], expect: []", 2, "needs a unit"),
        ("input: [{to: 30d, event: xid}], expect: []", 2, "at most 1,000,000"),
        ("input: [{recording: absent}], expect: []", 2, "No such file"),
    ],
)
def test_a_test_that_shows_nothing_does_not_pass(run, test, status, said):
    done = run(test)
    assert (done.returncode, said in done.stdout + done.stderr) == (status, True)
