"""Building and reading heartbeats."""

import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustream.formats import heartbeat, jsonl, record_schema
from gpustream.records import Record
from tests.support.fleet import agents_alert
from tests.support.records import sample

TAGS = {"host": "n1", "entity": "node", "id": "n1", "origin": "agent"}
VALUES = {"status": "critical", "alerts_complete": 1, "interval_seconds": 30.0}
CHECKER = jsonschema.Draft7Validator(json.loads(json.dumps(record_schema.schema())))


@given(st.lists(st.text(max_size=300), max_size=8), st.integers(0, 3), st.integers(250, 4000))
def test_a_heartbeat_gives_up_detail_before_it_gives_up_an_alert(messages, gpus, largest):
    alerts = [agents_alert("n1", str(number)) for number in range(len(messages))]
    alerts = [
        a.with_values(a.values | {"message": m}) for a, m in zip(alerts, messages, strict=True)
    ]
    samples = [sample(0, gpu, up=1) for gpu in range(gpus)]
    data = jsonl.encode(heartbeat.build(1, TAGS, VALUES, alerts, samples, largest))
    assert len(data) <= largest and jsonl.encode(jsonl.decode(data)) == data
    CHECKER.validate(as_json := json.loads(data))
    contents = heartbeat.contents_of(jsonl.decode(data))
    assert contents.alerts in (alerts, [])
    assert contents.alert_ids == (
        {a.values["alert_id"] for a in alerts} if contents.is_complete else set()
    )
    if any(each["kind"] == "sample" for each in as_json["records"]):
        assert contents.alerts == alerts


def test_the_default_limit_is_512_kib():
    alerts = [agents_alert("n1", f"{number:016x}") for number in range(3000)]
    built = heartbeat.build(1, TAGS, VALUES, alerts, [])
    contents = heartbeat.contents_of(built)
    assert (len(contents.alert_ids), contents.alerts, contents.is_complete) == (3000, [], True)


@pytest.mark.parametrize(
    "extra", ["", '{"records":7}', '{"records":[7]}', '{"records":[{"kind":"alert"}]}']
)
def test_a_list_that_cannot_be_read_ends_no_alert(extra):
    assert not heartbeat.contents_of(Record("heartbeat", 1, TAGS, VALUES, extra)).is_complete
