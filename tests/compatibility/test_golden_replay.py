"""A replay through every transform still gives what it gave in the first release.

Tags, values, kinds of record and the alerts of new rules may be added, and the messages of alerts
may be reworded. Everything else must stay: names, types, numbers, times and alert ids.
"""

import csv
import io
import json
import re

import jsonschema
import pytest
from pytest import approx

from tests.compatibility.released import copy_fixture, read_records, read_text
from tests.support.agent import gpustream, json_lines, write_pipeline

_ITEM = r'((?:\\.|[^\\=, ])+)=("(?:\\.|[^\\"])*"|(?:\\.|[^\\, ])+)'
_LINE = r"([^, ]+),((?:\\.|[^\\ ])+) (.+) (\d+)"


def number_or_text(text):
    """Only a float is compared as a number. Other values are compared as they are written."""
    return float(text) if re.fullmatch(r"-?\d+(\.\d+(e[-+]?\d+)?|e[-+]?\d+)", text) else text


def parse_json(text):
    return [
        ((one["v"], one["kind"]), one["time_us"], one["tags"], one["values"])
        for one in json_lines(text)
    ]


def parse_line_protocol(text):
    records = []
    for line in text.splitlines():
        measurement, tags, fields, time = re.fullmatch(_LINE, line).groups()
        values = {name: number_or_text(value) for name, value in re.findall(_ITEM, fields)}
        records.append((measurement, time, dict(re.findall(_ITEM, tags)), values))
    return records


def parse_csv(text):
    """Each row becomes a record with one value."""
    records = []
    for row in csv.DictReader(io.StringIO(text)):
        tags = {name: row[name] for name in ("host", "entity", "id", "index")}
        tags |= json.loads(row["tags"] or "{}")
        values = {row["field"]: number_or_text(row["value"])}
        records.append((row["kind"], row["time"], tags, values))
    return records


def by_identity(records):
    found = {}
    for kind, time, tags, values in records:
        names = (tags.get(name) for name in ("host", "entity", "id", "rule", "event", "code"))
        _, all_values = found.setdefault((kind, time, *names), (tags, {}))
        assert all_values.keys().isdisjoint(values), f"given out twice: {kind} {time} {tags}"
        all_values |= values
    return found


def assert_only_additions(today, released):
    kinds = {kind for kind, *_ in released}
    rules = {tags.get("rule") for _, _, tags, _ in released}
    today = by_identity(one for one in today if one[0] in kinds and one[2].get("rule") in rules)
    released = by_identity(released)
    assert today.keys() == released.keys()
    for identity, (old_tags, old_values) in released.items():
        tags, values = today[identity]
        assert tags.items() >= old_tags.items(), identity
        assert values.keys() >= old_values.keys(), identity
        for name, old in old_values.items():
            assert type(values[name]) is type(old), (identity, name)
            if not (name == "message" and "rule" in tags):
                expected = approx(old, rel=1e-9) if isinstance(old, float) else old
                assert values[name] == expected, (identity, name)


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    copy_fixture("replay", folder := tmp_path_factory.mktemp("replay"))
    for released_output in folder.glob("output.*"):
        released_output.unlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUSTREAM_RUNTIME_DIR", str(folder))
        done = gpustream("run", folder / "pipeline.yaml")
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize(
    ("name", "parse"),
    [("output.jsonl", parse_json), ("output.line", parse_line_protocol), ("output.csv", parse_csv)],
)
def test_the_output_has_only_been_added_to(replayed, name, parse):
    today = (replayed / name).read_text(encoding="utf-8")
    assert_only_additions(parse(today), parse(read_text(f"replay/{name}")))


def test_the_columns_of_csv_are_the_same(replayed):
    today = (replayed / "output.csv").read_text(encoding="utf-8")
    assert today.splitlines()[0] == read_text("replay/output.csv").splitlines()[0]


@pytest.mark.parametrize("name", ["output.jsonl", "output.csv"])
def test_a_released_recording_can_be_replayed(tmp_path, name):
    copy_fixture("replay", tmp_path)
    source = {"type": "replay", "path": name}
    done = gpustream("run", write_pipeline(tmp_path, sources=[source], sinks=[{"type": "stdout"}]))
    assert done.returncode == 0, done.stderr
    assert_only_additions(parse_json(done.stdout), parse_json(read_text("replay/output.jsonl")))


def test_released_records_fit_todays_record_schema():
    schema = json.loads(gpustream("schema", "record").stdout)
    validator = jsonschema.validators.validator_for(schema)(schema)
    for path in ("replay/output.jsonl", "busy-node/backlog.jsonl"):
        for record in read_records(path):
            validator.validate(record)
