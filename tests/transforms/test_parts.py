"""MIG instances, links and processes come and go, and must leave no state or alert behind."""

from pathlib import Path

from gpustream.config import loader
from gpustream.records import Record
from gpustream.runtime.chain import TransformChain
from gpustream.runtime.steps import Advance

RULE = "{type: threshold, rules: [{name: hog, field: process_memory_bytes, above: 10}]}"


def chain(transforms):
    text = (
        f"{{sources: [{{type: auto, fields: [default, processes]}}], transforms: [{transforms}]}}"
    )
    return TransformChain(loader.parse(text.encode(), Path("p.yaml"), with_sinks=False).transforms)


def poll(second, **memory):
    time_us, gpu = second * 10**6, {"host": "n", "entity": "gpu", "id": "G"}
    return [Record("sample", time_us, gpu, {"up": 1})] + [
        Record("sample", time_us, gpu | {"entity": "process", "id": pid, "parent": "G"}, values)
        for pid, held in memory.items()
        for values in [{"up": 1, "process_memory_bytes": held}]
    ]


def alerts(records):
    return [(r.values["state"], r.values.get("reason")) for r in records if r.kind == "alert"]


def test_the_alert_of_a_process_that_has_gone_expires():
    rules = chain(RULE)
    output = [r for second in range(5) for r in rules.process(poll(second, p=11))]
    output += [r for second in range(5, 60) for r in rules.process(poll(second))]
    assert alerts(output) == [("firing", None), ("resolved", "expired")]


def test_but_not_for_a_pause_of_the_agent_or_a_slow_watch():
    rules = chain(RULE)
    seconds = [0, 1, 2, 5000, 5001, *range(5002, 9000, 5)]
    polls = (poll(s, p=11) if s < 5002 or s % 20 == 2 else poll(s) for s in seconds)
    assert alerts(r for records in polls for r in rules.process(records)) == [("firing", None)]


def test_nor_while_its_gpu_is_down():
    rules = chain(RULE)
    output = [r for second in range(5) for r in rules.process(poll(second, p=11))]
    for second in range(5, 600):
        output += rules.process([poll(second)[0].with_values({"up": 0})])
    assert alerts(output) == [("firing", None)]


def test_it_expires_too_where_only_processes_come():
    rules, output = chain(RULE), []
    for second in range(60):
        records = poll(second, p=11)[1:] if second < 5 else []
        output += rules.process(records, Advance({"n": second * 10**6}))
    assert alerts(output) == [("firing", None), ("resolved", "expired")]


def test_a_rule_can_be_for_some_entities_only():
    rules = chain("{type: threshold, rules: [{name: on, field: up, above: 0, entity: process}]}")
    raised = [r for r in rules.process(poll(0, p=1)) if r.kind == "alert"]
    assert [alert.tags["entity"] for alert in raised] == ["process"]


def test_a_stream_of_short_processes_leaves_the_state_flat():
    rules = chain(f"{RULE}, {{type: health}}, {{type: rate}}, {{type: aggregate, every: 10s}}")
    sizes = []
    for second in range(10_000, 13_001):
        rules.process(poll(second, **{f"p{second}": 1}), Advance({"n": second * 10**6}))
        if second % 1000 == 0:
            sizes.append(sum(map(len, rules.state().values())))
    assert sizes[1] == sizes[2] == sizes[3]
