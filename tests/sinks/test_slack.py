import json

from gpustream import node
from gpustream.formats import text
from gpustream.records import Record
from gpustream.sinks.webhook import slack

BEGAN_US = 1_780_000_000_000_000
DAY_US = 86_400_000_000
TAGS = {"host": "n1", "entity": "gpu", "id": "GPU-1", "rule": "xid", "severity": "critical"}


def lines(monkeypatch, age_us, time_us, state):
    monkeypatch.setattr(node, "now_us", lambda: BEGAN_US + age_us)
    values = {"state": state, "since_us": BEGAN_US, "message": "Xid 95"}
    alert = Record("alert", time_us, TAGS | {"cluster": "<west>", "rack": "r4"}, values)
    return json.loads(slack.encode(alert))["text"].split("\n")


def test_an_old_fault_says_when_it_happened_and_has_the_pipelines_tags(monkeypatch):
    assert lines(monkeypatch, 20 * DAY_US, BEGAN_US, "firing")[1:3] == [
        "began 2026-05-28 20:26:40 UTC (20 days ago)",
        "cluster &lt;west&gt;, rack r4",
    ]


def test_a_resolution_has_both_times(monkeypatch):
    assert lines(monkeypatch, DAY_US, BEGAN_US + DAY_US, "resolved")[1] == (
        "began 2026-05-28 20:26:40 UTC (24 hours ago), ended 2026-05-29 20:26:40 UTC"
    )


def test_a_line_of_text_has_the_date_of_an_old_fault_alone():
    old, new = (
        Record("alert", at, TAGS, {"state": "firing"}) for at in (DAY_US * 9000, node.now_us())
    )
    first, second = text.encode_lines([old, new]).decode().splitlines()
    assert first.startswith("1994-08-2")
    assert second[2] == ":"
