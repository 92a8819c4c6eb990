import json
from typing import get_args

import pytest

from gpustream import node
from gpustream.formats import text
from gpustream.records import Action, Record
from gpustream.sinks.webhook import slack
from tests.support import records

BEGAN_US = 1_780_000_000_000_000
DAY_US = 86_400_000_000
TAGS = {"host": "n1", "entity": "gpu", "id": "GPU-1", "rule": "xid", "severity": "critical"}


def lines(monkeypatch, age_us, time_us, state):
    monkeypatch.setattr(node, "now_us", lambda: BEGAN_US + age_us)
    values = {"state": state, "since_us": BEGAN_US, "message": "Xid 95"}
    alert = Record("alert", time_us, TAGS | {"cluster": "<west>", "rack": "r4"}, values)
    return json.loads(slack.encode(alert))["text"].split("\n")


def test_an_old_fault_says_when_it_happened_and_has_the_pipelines_tags(monkeypatch):
    assert lines(monkeypatch, 20 * DAY_US, BEGAN_US, "firing")[1:4] == [
        "Began: 2026-05-28 20:26:40 UTC (20 days ago)",
        "Device: id GPU-1",
        "Tags: cluster=&lt;west&gt;, rack=r4",
    ]


def test_a_resolution_has_both_times(monkeypatch):
    assert lines(monkeypatch, DAY_US, BEGAN_US + DAY_US, "resolved")[1] == (
        "Began: 2026-05-28 20:26:40 UTC (24 hours ago). Ended: 2026-05-29 20:26:40 UTC"
    )


def test_a_line_of_text_has_the_date_of_an_old_fault_alone():
    old, new = (
        Record("alert", at, TAGS, {"state": "firing"}) for at in (DAY_US * 9000, node.now_us())
    )
    first, second = text.encode_lines([old, new]).decode().splitlines()
    assert first.startswith("1994-08-2")
    assert second[2] == ":"


def message(record):
    return json.loads(slack.encode(record))["text"].split("\n")


@pytest.mark.parametrize("action", sorted(set(get_args(Action)) - {"none"}))
def test_a_firing_says_what_to_do_in_words(action):
    advice = message(records.alert(0, action=action))[1]
    assert advice.startswith("What to do: ")
    assert action not in advice


def test_a_resolution_says_why_it_ended_and_asks_for_nothing():
    values = {"action": "reboot_node", "reason": "superseded", "count": 3, "earlier": 2}
    headline, why, _, repeats, *rest = message(records.alert(0, state="resolved", **values))
    assert headline == "RESOLVED (was critical) on n1 gpu 0: hot"
    assert why == "Why it ended: a newer alert reports the same problem, which is not over."
    assert repeats == "It happened 3 times. The same alert has fired here 2 times before."
    assert rest == ["Device: id GPU-0", "Rule: hot. Alert id: a1"]


def test_the_count_of_an_alert_on_a_counter_is_its_growth():
    lines = message(records.alert(0, state="resolved", field="pcie_replays", count=1200))
    assert "pcie_replays rose by 1,200 in all." in lines


def test_an_event_is_not_taken_for_an_alert():
    headline, *_, name = message(records.event(0))
    assert (headline, name) == ("Event (warning) on n1 gpu 0: xid", "Event: xid")
