"""`absent` and `outlier`, and how a rule's alerts move to another copy."""

import msgspec
import pytest

from gpustream.config.errors import BadPipeline
from gpustream.jobs.job_events import job_start, job_tags
from gpustream.records import PartitionTime, Record
from gpustream.runtime.steps import Advance, AdvancePartition
from tests.support.records import EPOCH_US, at, sample, tags, transform


def rules(text):
    return transform(f"{{type: threshold, rules: [{text}]}}")


def told(records):
    """Each alert's second, state and device."""
    alerts = (one for one in records if one.kind == "alert")
    return [(round((a.time_us - EPOCH_US) / 1e6), a.values["state"], a.tags["id"]) for a in alerts]


def polls(seconds, hosts=("n1", "n2"), gpus=2, is_silent=lambda *_: False):
    return [
        sample(second + gpu / 1000, gpu, host, up=1)
        for second in range(seconds)
        for host in hosts
        for gpu in range(gpus)
        if not is_silent(second, host, gpu)
    ]


def node_event(second, name, host="n1"):
    own = {"host": host, "entity": "node", "id": host, "event": name, "severity": "info"}
    return Record("event", at(second), own, {"count": 1})


ABSENT = "{name: silent, absent: 20s}"


def test_a_silent_host_gives_one_alert_and_none_for_its_gpus():
    records = polls(100, is_silent=lambda second, host, _: host == "n2" and 10 <= second < 60)
    output = rules(ABSENT).process(records)
    assert told(output) == [(29, "firing", "n2"), (60, "resolved", "n2")]
    assert "index" not in next(one for one in output if one.kind == "alert").tags


def test_a_silent_gpu_among_others():
    records = polls(100, ["n1"], is_silent=lambda second, _, gpu: gpu == 1 and 10 <= second < 60)
    assert told(rules(ABSENT).process(records)) == [
        (29, "firing", "GPU-1"),
        (60, "resolved", "GPU-1"),
    ]
    assert told(rules("{name: silent, absent: 20s, entity: node}").process(records)) == []


def test_a_host_that_sends_a_backlog_or_has_a_slow_clock_is_not_silent():
    late = (
        Record(r.kind, r.time_us - 3600 * 10**6 * (r.tags["host"] == "n2"), r.tags, r.values)
        for r in polls(100)
    )
    assert told(rules(ABSENT).process(list(late))) == []


def test_released_gpus_are_not_absent():
    records = polls(100, is_silent=lambda second, host, _: host == "n1" and 10 <= second < 60)
    records += [node_event(9.5, "release"), node_event(59.5, "resume")]
    assert told(rules(ABSENT).process(sorted(records, key=lambda r: r.time_us))) == []


def test_silence_counts_by_the_partitions_time_and_only_while_that_is_watched():
    rule = rules(ABSENT)

    def turn(second, records=(), watched_since=0, moving=()):
        rule.rule_engine.follow_partition(PartitionTime(at(second), at(watched_since)), moving)
        return told(rule.process(list(records)) + AdvancePartition(Advance({})).apply(rule, 0))

    assert turn(1, polls(1)) == []
    assert turn(100, watched_since=90) == []
    assert turn(111, watched_since=90, moving={"n2"}) == [(20, "firing", "n1")]


def node(seconds, value, gpus=8, first=0, **more):
    """`value` is given the second and the GPU."""
    return [
        sample(second + gpu / 1000, gpu, sm_clock_mhz=value(second, gpu), **more)
        for second in range(seconds)
        for gpu in range(gpus)
    ][first:]


OUTLIER = "{name: straggler, field: sm_clock_mhz, outlier: 15%, for: 10s"


def slow_third(second, gpu):
    return 1200 if gpu == 3 and 5 <= second < 40 else 1980 - 15 * gpu


@pytest.mark.parametrize("more", ["", ", side: below"])
def test_a_gpu_that_stays_far_from_its_peers(more):
    output = rules(OUTLIER + more + "}").process(node(60, slow_third))
    assert told(output) == [(15, "firing", "GPU-3"), (40, "resolved", "GPU-3")]
    assert "1200 where its 7 peers have about 1905" in str(output)


@pytest.mark.parametrize(
    ("more", "records"),
    [
        (", side: above", node(60, slow_third)),
        (
            ", when: {field: gpu_util_percent, above: 50}",
            node(60, slow_third, gpu_util_percent=3.0),
        ),
        ("", node(60, lambda second, gpu: 1200 if gpu == second // 5 % 8 else 1980)),
        ("", node(60, lambda second, gpu: 1200 if gpu < 4 else 1980)),
        ("", node(60, lambda second, gpu: 1200 if gpu else 1980, gpus=2)),
        ("", node(60, lambda second, gpu: 400 if second % 2 else 1980, first=5)),
    ],
    ids=["side", "idle", "in turns", "two halves", "one peer", "all in step, met in mid-poll"],
)
def test_what_is_no_outlier(more, records):
    assert told(rules(OUTLIER + more + "}").process(records)) == []


def test_peers_are_those_of_the_same_job():
    def clock(second, gpu):
        return {0: 600, 1: 600, 2: 600, 7: 1200}.get(gpu, 1980)

    by_index = job_start(at(0), job_tags("n1", "a", {}), "command", ["0", "1", "2"])
    devices = {"state": "running", "devices": "GPU-3,GPU-4,GPU-5,GPU-6,GPU-7"}
    by_id = Record("job", at(0), job_tags("n1", "b", {}), devices)
    assert len(told(rules(OUTLIER + "}").process(node(20, clock)))) == 3
    assert told(rules(OUTLIER + "}").process([by_index, by_id, *node(20, clock)])) == [
        (10, "firing", "GPU-7")
    ]


def test_peers_can_be_all_the_hosts_gpus():
    alone = job_start(at(0), job_tags("n1", "a", {}), "command", ["3"])
    records = [alone, *node(20, slow_third)]
    assert told(rules(OUTLIER + "}").process(records)) == []
    assert told(rules(OUTLIER + ", peers: host}").process(records)) == [(15, "firing", "GPU-3")]


def test_an_outlier_whose_peers_have_gone_ends():
    alone = [sample(second, 3, sm_clock_mhz=1200) for second in range(20, 40)]
    output = rules(OUTLIER + "}").process(node(20, slow_third) + alone)
    assert [one.values.get("reason") for one in output if one.kind == "alert"] == [None, "expired"]


def xid(second):
    return Record(
        "event", at(second), tags(event="xid", code="31", severity="warning"), {"count": 1}
    )


@pytest.mark.parametrize(
    "rule",
    [
        "{name: r, field: ecc_correctable_errors, below: 50, for: 3s}",
        "{name: r, field: ecc_correctable_errors, increase: 2, within: 5s}",
        "{name: r, event: xid, quiet: 5s}",
    ],
)
@pytest.mark.parametrize("warmed_from", [0, 20, 30])
def test_another_copy_resolves_an_alert_under_the_same_id(rule, warmed_from):
    def seconds(start, end):
        counts = [sample(s, ecc_correctable_errors=min(s, 50)) for s in range(start, end)]
        return sorted([*counts, *map(xid, range(start, min(end, 50)))], key=lambda r: r.time_us)

    old, new = rules(rule), rules(rule)
    [firing] = [one for one in old.process(seconds(0, 30)) if one.kind == "alert"]
    new.process(seconds(warmed_from, 30) or [sample(29, up=1)])
    assert new.rule_engine.adopt(firing, replaces=True)
    [ended] = [one for one in new.process(seconds(30, 70)) if one.kind == "alert"]
    [expected] = [one for one in old.process(seconds(30, 70)) if one.kind == "alert"]
    assert (ended.tags, ended.time_us) == (firing.tags, expected.time_us)
    assert (
        ended.values.items() >= {"alert_id": firing.values["alert_id"], "state": "resolved"}.items()
    )


def test_an_alert_is_not_adopted_beside_one_for_the_same_fault():
    first, second = (rules("{name: r, field: up, below: 1}") for _ in range(2))
    [firing] = first.process([sample(0, up=0)])[1:]
    second.process([sample(1, up=0)])
    assert not second.rule_engine.adopt(firing)
    assert not rules("{name: other, field: up, below: 1}").rule_engine.adopt(firing)


@pytest.mark.parametrize(
    "text",
    [
        "{type: rate}",
        "{type: derivative}",
        "{type: aggregate, every: 7s}",
        "{type: cycle, field: sm_clock_mhz, window: 30s, every: 5s}",
        f"{{type: threshold, rules: [{ABSENT}, {OUTLIER}}}]}}",
        "{type: threshold, rules: [{name: r, field: sm_clock_mhz, below: 1500, for: 9s}]}",
        "{type: threshold, rules: [{name: r, field: energy_joules, increase: 900, within: 20s}]}",
    ],
)
@pytest.mark.parametrize("cut", [3, 101, 180, 333, 520])
def test_a_transform_that_is_restored_host_by_host_gives_the_same_output(text, cut):
    records = [
        sample(s + gpu / 1000, gpu, host, sm_clock_mhz=slow_third(s, gpu), energy_joules=s * s / 1)
        for s in range(90)
        for host in ("n1", "n2")
        for gpu in range(4)
        if host == "n1" or not 20 <= s < 60
    ]
    whole, restored = transform(text), transform(text)
    whole.process(records[:cut])
    for host in ("n2", "n1"):
        if snapshot := whole.snapshot_host(host):
            restored.restore(msgspec.json.decode(msgspec.json.encode(snapshot)))
    assert restored.process(records[cut:]) == whole.process(records[cut:])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("{name: r, absent: 1m, field: up}", "takes no field"),
        ("{name: r, absent: 1m, for: 1m}", "`for` goes with"),
        ("{name: r, absent: 1m, entity: process}", "others come and go"),
        ("{name: r, outlier: 5%}", "field: is required"),
        ("{name: r, field: up, outlier: far}", "such as 20%"),
        ("{name: r, field: up, above: 1, side: below}", "`side` goes with `outlier`"),
    ],
)
def test_mistakes(text, said):
    with pytest.raises(BadPipeline, match=said):
        rules(text)


def test_a_host_that_is_back_just_after_a_take_over_ends_its_alert():
    old, new = rules(ABSENT), rules(ABSENT)
    records = polls(40, is_silent=lambda second, host, _: host == "n2" and second >= 10)
    [firing] = [one for one in old.process(records) if one.kind == "alert"]
    new.process(polls(10))
    assert new.rule_engine.adopt(firing)
    assert told(new.process([sample(11, host="n2", up=1)])) == [(29, "resolved", "n2")]


def test_an_outlier_holds_through_a_pause_but_not_through_an_outage():
    def poll(second, util):
        clocks = [1980, 1980, 1980, 1000]
        return [
            sample(second, n, sm_clock_mhz=c, gpu_util_percent=util) for n, c in enumerate(clocks)
        ]

    rule = OUTLIER + ", when: {field: gpu_util_percent, above: 50}}"
    pausing = [one for second in range(15) for one in poll(second, 99.0 * (second != 5))]
    assert told(rules(rule).process(pausing)) == [(10, "firing", "GPU-3")]
    assert told(rules(rule).process([*poll(0, 99.0), *poll(3600, 99.0), *poll(3601, 99.0)])) == []
