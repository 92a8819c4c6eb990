"""Tests what a team can put in its rules: labels, a runbook, a message, a scope and units."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustream.alerts.runbooks import rules_with_entries
from gpustream.errors import GpustreamError
from gpustream.fields.quantities import parse_quantity
from gpustream.records import Record, is_fault_of_node
from gpustream.runtime.chain import TransformChain
from tests.guides.test_on_call_entries import PAGE, entries
from tests.support.jobs import run, started, stopped
from tests.support.records import at, sample, tags, transform


def alerts(rule, records):
    rules = transform(f"{{type: threshold, rules: [{{name: r, {rule}}}]}}")
    output = run(records, transform("{type: jobs}"), rules)
    return [record for record in output if record.kind == "alert" and record.tags["rule"] == "r"]


def test_labels_runbook_and_message_are_on_the_firing_and_the_resolution():
    rule = "field: power_watts, above: 0.3kW, labels: {team: vision}, runbook_url: 'https://w/p', "
    rule += (
        "message: '{host} GPU {index} of {user} ({pod}): {value:.1f} over {limit} {team} {x} {}'"
    )
    stream = [sample(t, up=1, power_watts=watts) for t, watts in ((0, 1.0), (2, 412.345), (3, 1.0))]
    firing, ending = alerts(rule, [*stream, started(1, "7", "0", user="{host}")])
    assert (
        firing.values["message"] == "n1 GPU 0 of {host} (unknown): 412.3 over 0.3kW vision {x} {}"
    )
    assert firing.tags["team"] == ending.tags["team"] == "vision"
    assert firing.values["runbook_url"] == ending.values["runbook_url"] == "https://w/p"


def test_a_default_rule_and_one_xid_take_labels():
    health = transform(
        "{type: health, rules: {xid: {labels: {a: b}}}, xids: {79: {labels: {c: d}}}}"
    )
    event = Record("event", at(0), tags(event="xid", code="79", severity="critical"), {"count": 1})
    [firing] = [record for record in run([event], health) if record.kind == "alert"]
    assert firing.tags.items() >= {"a": "b", "c": "d"}.items()


def test_a_scope_follows_the_job_on_a_gpu_without_tags_on_samples():
    stream = [sample(t, gpu, up=1, power_watts=500.0) for t in range(0, 40, 2) for gpu in range(3)]
    stream += [started(3, "a", "0", namespace="team-a"), started(3, "b", "1", namespace="infra")]
    stream += [stopped(21, "a")]
    stream += [
        Record("event", at(9), tags(gpu, event="xid", severity="warning"), {}) for gpu in (0, 1)
    ]
    found = alerts("field: power_watts, above: 1, for: 4s, tags: {namespace: team-*}", stream)
    assert [(a.tags["index"], a.time_us, a.values.get("reason")) for a in found] == [
        ("0", at(8), None),
        ("0", at(22), "expired"),
    ]
    assert {a.tags["index"] for a in alerts("event: xid, tags: {namespace: infra}", stream)} == {
        "1"
    }


def test_keep_for_holds_an_outlier_over_a_short_recovery():
    stream = [
        sample(t, gpu, up=1, sm_clock_mhz=900 if gpu == 0 and not 100 <= t < 110 else 1900)
        for t in range(0, 300, 5)
        for gpu in range(4)
    ]
    rule = "field: sm_clock_mhz, outlier: 20%, for: 10s"
    assert (len(alerts(rule, stream)), len(alerts(f"{rule}, keep_for: 1m", stream))) == (3, 1)


def test_a_limit_with_a_unit():
    stream = [
        sample(t, memory_free_bytes=size)
        for t, size in enumerate([2 << 30, 1 << 30, 5 << 29, 4 << 30])
    ]
    found = alerts("field: memory_free_bytes, below: 2GiB, clear: 3GiB", stream)
    assert [(each.time_us, each.values["message"]) for each in found] == [
        (at(1), "memory_free_bytes is 1GiB, below 2GiB"),
        (at(3), "memory_free_bytes is back at 4GiB"),
    ]


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (
            "field: power_watts, above: 2GiB",
            "not a unit of power_watts; write an amount such as 80W",
        ),
        ("field: pcie_replays, above: 5%", "write a plain number"),
        ("field: memory_used_bytes, above: 2G", "an amount such as 2GiB"),
        ("field: up, below: 1, when: {field: power_watts, above: 5C}", "not a unit of power_watts"),
        ("field: up, below: 1, labels: {severity: low}", "gpustream sets this tag itself"),
        ("field: up, below: 1, runbook_url: 'javascript:alert(1)'", "begins with https://"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(rule, cause):
    with pytest.raises(GpustreamError, match=re.escape(cause)):
        alerts(rule, [])


@given(
    st.integers(0, 10**6),
    st.sampled_from(
        [("KiB", 1024), ("GB/s", 10**9), (" kWh", 3.6e6), ("GHz", 1000), ("m", 60), ("%", 1)]
    ),
)
def test_an_amount_is_in_the_fields_own_unit(number, unit):
    assert parse_quantity(f"{number}{unit[0]}") == number * unit[1]


def test_each_default_rule_has_an_anchor_in_the_guide():
    anchors = {*re.findall(r"^### `(\w+)`$", PAGE, re.M), *re.findall(r'<a id="(\w+)">', PAGE)}
    assert anchors >= rules_with_entries() >= entries().keys()


def test_a_scope_holds_within_one_batch_and_on_a_shared_gpu_and_is_no_fault_of_the_node():
    stream = [sample(t, up=1, power_watts=500.0) for t in range(0, 200, 2)]
    stream += [started(3, "a", "0", namespace="team-a"), started(51, "b", "0"), stopped(101, "a")]
    rule = "{name: r, field: power_watts, above: 1, tags: {namespace: team-*}, message: '{job_id}'}"
    chain = TransformChain(
        [transform("{type: jobs}"), transform(f"{{type: threshold, rules: [{rule}]}}")]
    )
    output = chain.process(sorted(stream, key=lambda record: record.time_us))
    firing, ending = (record for record in output if record.kind == "alert")
    assert (firing.time_us, ending.time_us, firing.values["message"]) == (at(4), at(102), "a")
    assert not is_fault_of_node(firing)
