"""What pipelines/tests/health.yaml does not show: tuning, counting GPUs, and the invariants."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustream.config.errors import BadPipeline
from gpustream.faults.catalog import fault_event, table
from gpustream.records import Record
from tests.support.records import at, sample, tags, transform

NODE = {"host": "n1", "entity": "node", "id": "n1"}


def health(options=""):
    return transform(f"{{type: health, {options}}}")


def fault(seconds, code, gpu=0, event="xid", **values):
    return fault_event(at(seconds), tags(gpu), event, str(code), values)


def control(seconds, name, **values):
    return Record("event", at(seconds), NODE | {"event": name}, {"count": 1} | values)


def alerts(judge, *records):
    return [record for record in judge.process(list(records)) if record.kind == "alert"]


def story(records):
    return [(r.tags["rule"], r.values.get("reason", "firing")) for r in records]


@pytest.mark.parametrize("event", table())
def test_every_code_alerts_as_its_table_says_but_for_users_bugs(event):
    for code, meaning in table()[event].items():
        # Three times, because a PCIe error that is not fatal alerts only when it recurs.
        raised = alerts(health(), *(fault(second, code, event=event) for second in range(3)))
        is_fault = meaning.cause != "app" and meaning.severity != "info"
        expected = [(code, meaning.severity, meaning.action)] * is_fault
        assert [
            (a.tags["code"], a.tags["severity"], a.values["action"]) for a in raised
        ] == expected


@pytest.mark.parametrize(
    ("options", "codes", "severities"),
    [
        ("xids: {79: off}", [79, 48], ["critical"]),
        ("xids: {079: warning}", [79], ["warning"]),
        ("xids: {13: on, 43: critical}", [13, 43, 31], ["warning", "critical"]),
        ("xids: {13: {count: 3, within: 1m}}", [13, 13], []),
        ("xids: {13: {count: 3, within: 1m}}", [13, 13, 13, 13], ["warning"]),
        ("xids: {171: critical}", [48, 171], ["critical"]),
        ("rules: {xid: off}", [79], []),
        ("rules: {xid: {codes: [79]}, gpu_missing: {for: 1m}}", [48, 63, 79], ["critical"]),
        ("rules: {xid: {min_severity: critical}}", [92, 95], ["critical"]),
    ],
)
def test_codes_can_be_tuned(options, codes, severities):
    raised = alerts(health(options), *(fault(n, code) for n, code in enumerate(codes)))
    assert [alert.tags["severity"] for alert in raised] == severities


def test_a_rule_can_be_tuned():
    judge = health("rules: {pcie_replays: {increase: 2, severity: critical}, gpu_lost: {for: 0}}")
    raised = alerts(judge, sample(0, pcie_replays=0), sample(1, pcie_replays=2), sample(2, up=0))
    assert [(a.tags["rule"], a.tags["severity"]) for a in raised] == [
        ("pcie_replays", "critical"),
        ("gpu_lost", "critical"),
    ]


@pytest.mark.parametrize(
    ("yaml", "said"),
    [
        ("{type: health, rules: {pcie_narow: off}}", "did you mean 'pcie_narrow'"),
        (
            "{type: health, rules: {gpu_lost: {within: 1m}}}",
            "gpu_lost.within: .* did you mean `for`",
        ),
        ("{type: health, xids: {13: {count: 5}}}", "xids.13.count: .* needs `within`"),
        ("{type: health, xids: {x79: off}}", "not a number"),
        (
            "{type: threshold, rules: [{name: r, event: ras, codes: [fatal]}]}",
            "has no code 'fatal'",
        ),
        (
            "{type: threshold, rules: [{name: r, event: xid, field: up}]}",
            "does not go with `event`",
        ),
        ("{type: threshold, rules: [{name: r, event: xid, unless: [q]}]}", "no rule of this"),
        (
            "{type: threshold, rules: [{name: r, field: up, below: 1, count: 2}]}",
            "goes with `event`",
        ),
        ("{type: threshold, rules: [{name: r, field: up, below: 1C}]}", "write a plain number"),
        ("{type: threshold, rules: [{name: r, field: problem, above: 0}]}", "holds text"),
        ("{type: threshold, rules: [{name: r, field: up, above: device_name}]}", "holds text"),
        ("{type: threshold, rules: [{name: r, field: up, above: 0, share: 5%}]}", "needs `for`"),
        ("{type: health, rules: {fabric: {above: 1}}}", "has no `above`"),
        ("{type: health, rules: {source_down: {above: 1}}}", "take severity"),
    ],
)
def test_mistakes_are_named(yaml, said):
    with pytest.raises(BadPipeline, match=said):
        transform(yaml)


def test_a_rule_on_events_counts_folded_ones_per_gpu_and_code_within_its_span():
    rule = "{name: r, event: xid, codes: [13, 31], count: 10, within: 1m}"
    judge = transform(f"{{type: threshold, rules: [{rule}]}}")
    spread = [fault(0, 13, count=6), fault(1, 31, count=6), fault(2, 13, gpu=1, count=6)]
    assert alerts(judge, *spread, fault(3, 43, count=99), fault(61, 13, count=6)) == []
    [firing] = alerts(judge, fault(62, 13, count=4), fault(70, 13, count=5))
    assert (firing.values["since_us"], firing.values["count"]) == (at(61), 10)
    [resolved] = judge.advance(at(999), "n1")
    assert (resolved.time_us, resolved.values["count"]) == (at(130), 15)


def test_a_mild_fault_does_not_hide_a_fatal_one_of_its_code():
    mild = fault(0, 145)
    fatal = Record("event", at(1), mild.tags | {"severity": "critical"}, mild.values)
    assert [a.tags["severity"] for a in alerts(health(), mild, fatal)] == ["warning", "critical"]


def test_a_lost_gpu_keeps_its_address_and_serial_and_its_xid_is_no_second_page():
    known = Record("sample", at(0), tags(pci="0000:1a:00.0", serial="165"), {"up": 1})
    [alert] = alerts(health(), known, sample(1, up=0), sample(4, up=0), fault(5, 79))
    assert (alert.tags["pci"], alert.tags["serial"]) == ("0000:1a:00.0", "165")


def test_what_was_silent_fires_when_the_alert_before_it_recovers():
    lost = [sample(0, up=0), sample(3, up=0), fault(4, 79), *polls([5, 36], [0])]
    assert story(alerts(health(), *lost)) == [
        ("gpu_lost", "firing"),
        ("gpu_lost", "recovered"),
        ("xid", "firing"),
    ]


def test_a_gpu_that_the_reboot_brings_back_pages_no_more_however_late_the_agent_starts():
    judge = health()
    alerts(judge, fault(0, 79), sample(1, up=0), sample(4, up=0))
    after = alerts(judge, control(100, "boot"), sample(900, up=1), sample(2000, up=1))
    assert story(after) == [("xid", "reset")]


def test_a_reboot_does_not_end_a_fault_that_came_after_it():
    raised = alerts(health(), fault(10, 48), control(20, "boot", since_us=at(5)))
    assert story(raised) == [("xid", "firing")]


@pytest.mark.parametrize(
    ("vendor", "joules", "is_reset"),
    [("nvidia", 500.0, True), ("nvidia", 8e6, False), ("amd", 500.0, False)],
)
def test_an_energy_counter_that_starts_again_is_a_reset(vendor, joules, is_reset):
    def energy(seconds, value):
        return Record("sample", at(seconds), tags(vendor=vendor), {"energy_joules": value})

    raised = alerts(health(), energy(0, 9e6), fault(1, 95), energy(60, joules), fault(70, 95))
    assert story(raised)[1:] == [("xid", "reset"), ("xid", "firing")] * is_reset
    assert raised[-1].values.get("earlier") == (1 if is_reset else None)


def test_what_an_amd_reset_does_not_end():
    failed = [fault(0, "failed", event="gpu_reset"), fault(9, "ended", event="gpu_reset")]
    worn = [fault(0, "over_limit", 1, "bad_pages"), fault(9, "succeeded", 1, "gpu_reset")]
    assert {reason for _, reason in story(alerts(health(), *failed, *worn))} == {"firing"}


def test_a_new_boot_id_ends_alerts_whatever_the_clock_says():
    raised = alerts(health(), fault(900, 48), control(20, "boot", since_us=at(5), boot_id="b"))
    assert story(raised) == [("xid", "firing"), ("xid", "reset")]


@pytest.mark.parametrize("step", [-3600, 3600])
def test_spans_keep_their_length_when_the_clock_is_set(step):
    judge = health()
    alerts(judge, fault(0, 92), sample(0, clock_event_reasons=8), sample(50, clock_event_reasons=8))
    later = [sample(step + t, clock_event_reasons=8) for t in (51, 60, 901)]
    raised = alerts(judge, control(step + 50, "clock_step", step_us=step * 10**6), *later)
    assert [(alert.tags["rule"], alert.time_us) for alert in raised] == [
        ("slowdown", at(step + 60)),
        ("xid", at(step + 900)),
    ]


def polls(seconds, gpus, **values):
    return [sample(t, gpu, **(values or {"up": 1})) for t in seconds for gpu in gpus]


def down(seconds, gpus):
    return polls(seconds, gpus, up=0)


CRASH = Record(
    "event", at(2.5), NODE | {"event": "driver_crash", "severity": "warning"}, {"count": 1}
)


@pytest.mark.parametrize(
    ("records", "rules"),
    [
        # A hang in the middle of a slow poll, found GPU by GPU.
        (polls([10], [0, 1]) + down([13, 20], [2, 3]) + down([23], [0, 1]) + down([30], range(4)),
         ["driver_hung"]),
        # One that is polled faster than the others hangs alone.
        (polls([15], [1, 2, 3]) + down(range(18, 30), [0]) + polls([30], [1]) + down([31], [0]),
         ["gpu_lost"]),
        # A new driver process is slow to start; or never does.
        ([CRASH, *down(range(3, 20), range(4)), *polls([20], range(4))], ["driver_crash"]),
        ([CRASH, *down(range(3, 40), range(4))], ["driver_crash", "driver_hung"]),
        ([sample(1, row_remap_failed=1), *down(range(3, 9), range(4))],
         ["row_remap_failed", "driver_hung"]),
    ],
)  # fmt: skip
def test_whether_it_is_one_gpu_or_the_driver(records, rules):
    raised = alerts(health(), *polls([0], range(4)), *records)
    assert story(raised) == [(rule, "firing") for rule in rules]


def test_a_short_run_leaves_no_gpu_missing():
    before, after = health("expect_gpus: 2"), health("expect_gpus: 2")
    alerts(before, *polls([0], [0, 1]))
    after.restore(json.loads(json.dumps(before.snapshot())))
    assert alerts(after, *polls(range(9, 20), [0, 1])) == []


def test_a_new_gpu_at_the_address_ends_the_old_ones_alerts():
    def gpu(seconds, number, up):
        return Record("sample", at(seconds), tags(number, pci="0000:1a:00.0"), {"up": up})

    raised = alerts(health(), gpu(0, 0, 0), gpu(3, 0, 0), gpu(60, 1, 1))
    assert story(raised) == [("gpu_lost", "firing"), ("gpu_lost", "removed")]


def test_expected_gpus():
    judge = health("expect_gpus: 3")
    assert (
        alerts(judge, *polls(range(20), [0, 1, 2]), *polls(range(3600, 3900, 30), [0, 1, 2])) == []
    )
    [firing] = alerts(judge, *polls(range(3900, 4100), [0, 1]))
    assert (firing.series, firing.values["value"]) == (("n1", "node", "n1"), 2.0)
    assert story(alerts(judge, *polls(range(4100, 4103), [0, 1, 2]))) == [
        ("gpu_missing", "recovered")
    ]


def test_a_gpu_that_has_paged_is_not_missing_too():
    raised = alerts(health("expect_gpus: 2"), fault(0, 79, gpu=1), *polls(range(20), [0]))
    assert story(raised) == [("xid", "firing")]


def test_all_gpus_are_missing_while_no_source_gives_any():
    judge = health("expect_gpus: 2")
    down = NODE | {"entity": "component", "id": "auto", "rule": "source_down"}
    judge.process([Record("alert", at(0), down, {"state": "firing"})])
    assert story(judge.advance(at(1), "n1") + judge.advance(at(9), "n1")) == [
        ("gpu_missing", "firing")
    ]


def test_a_restart_keeps_only_what_its_rules_still_want():
    before, after = health(), health("xids: {48: off}, rules: {row_remap_failed: off}")
    alerts(before, fault(0, 48), fault(0, 119), sample(0, row_remap_failed=1))
    after.restore(json.loads(json.dumps(before.snapshot())))
    assert [alert.tags["code"] for alert in after.alerts()] == ["119"]


STEPS = st.lists(
    st.tuples(
        st.sampled_from([0.001, 1, 3, 200, 1000]),
        st.integers(0, 1),
        st.sampled_from([79, 48, 63, 92, 119, 154, 171, "up", "down", "ecc", "boot", "clear"]),
        st.booleans(),
    ),
    max_size=40,
)


# After a restart, `gpu_lost` waits anew to hear from the other GPUs, which only this rule needs.
@pytest.mark.parametrize("options", ["", "rules: {driver_hung: off}"])
@given(steps=STEPS)
def test_each_firing_has_one_resolution_whenever_the_agent_restarts(options, steps):
    judge, whole, records, out, now, errors = health(options), health(options), [], [], 0, 0
    for pause, gpu, what, restarts in [
        *steps,
        (1, 0, "up", 0),
        (1, 1, "up", 0),
        (1, 0, "up", 0),
        (1, 0, "boot", 0),
    ]:
        now, errors = now + pause, errors + (what == "ecc")
        if what in ("boot", "clear"):
            records.append(control(now, what))
        elif isinstance(what, int):
            records.append(fault(now, what, gpu))
        else:
            values = {"up": 0} if what == "down" else {"up": 1, "ecc_uncorrectable_errors": errors}
            records.append(sample(now, gpu, **values))
        if restarts:
            saved, judge = json.dumps(judge.snapshot()), health(options)
            judge.restore(json.loads(saved))
        out += alerts(judge, records[-1])
    out += judge.advance(at(now + 9999), "n1")
    if options:
        assert out == alerts(whole, *records) + whole.advance(at(now + 9999), "n1")
    lives = {}
    for alert in out:
        lives.setdefault(alert.values["alert_id"], []).append(alert)
    for firing, resolved in lives.values():
        assert (firing.values["state"], resolved.values["state"]) == ("firing", "resolved")
        assert firing.tags == resolved.tags
        assert firing.time_us < resolved.time_us


def energy(seconds, joules, **values):
    return sample(seconds, energy_joules=float(joules), **values)


STANDING = {"ecc_uncorrectable_errors": 1, "row_remap_pending": 1}


@pytest.mark.parametrize(
    "later",
    [
        [energy(3, 0), energy(4, 9_001_000)],
        [energy(3, 500), energy(4, 9_001_000)],
        [energy(3, 8_999_999.999), energy(4, 9_001_000)],
        [energy(90, 500, **STANDING), energy(91, 900, **STANDING)],
        [energy(t, t, ecc_uncorrectable_errors=0, row_remap_pending=1) for t in (90, 200)],
    ],
    ids=["reads 0", "reads low", "dips", "errors still stand", "the remap is still pending"],
)
@pytest.mark.parametrize("first", [fault(1, 48), sample(1, **STANDING)], ids=["xid", "counter"])
def test_only_a_real_reset_ends_an_alert(first, later):
    judge = health()
    alerts(judge, energy(0, 9e6, ecc_uncorrectable_errors=0), first)
    standing = STANDING if "row_remap_pending" in later[0].values else {}
    assert alerts(judge, energy(2, 9e6, **standing), *later) == []


@pytest.mark.parametrize(
    ("persistence", "before", "is_reset"), [(1, {}, True), (0, {}, False), (0, STANDING, True)]
)
def test_without_persistence_mode_a_reset_must_have_mended_something(persistence, before, is_reset):
    after = dict.fromkeys(before, 0) | {"persistence_mode": persistence}
    records = [energy(0, 9e6), fault(1, 48), energy(2, 9e6, **before), energy(90, 500, **after)]
    assert story(alerts(health(), *records))[1:] == [("xid", "reset")] * is_reset


@pytest.mark.parametrize(
    ("counts", "new"),
    [
        ([2, 0, 2, 2], 0),
        ([500, 400, 400, 400, 500], 0),
        ([500, 400, 400, 400, 401], 1),
        ([2, 0, 3], 1),
        ([2, 0, 0, 0, 2], 2),
        ([12, 3, 3, 3], 3),
    ],
)
def test_a_counter_that_falls_has_only_grown_by_what_is_new(counts, new):
    samples = (sample(20 * n, retired_pages=count) for n, count in enumerate(counts))
    assert [alert.values["count"] for alert in alerts(health(), *samples)] == [new] * bool(new)


@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), max_size=30))
def test_single_readings_of_zero_never_add_to_a_count(steps):
    judge, total, seconds = health("rules: {nvlink_rx_errors: {quiet: 1d}}"), 5, 0
    alerts(judge, sample(0, nvlink_rx_errors=total))
    for growth, is_misread in steps:
        total += growth
        for count in [0, total] if is_misread else [total]:
            seconds += 1
            alerts(judge, sample(seconds, nvlink_rx_errors=count))
    assert sum(alert.values["count"] for alert in judge.alerts()) == total - 5


@pytest.mark.parametrize("codes", [(48, 95), (95, 48), (48, 94), (119, "driver"), ("driver", 120)])
def test_two_reports_of_one_fault_are_one_page(codes):
    events = (
        fault(n, code, event="gpu_unavailable" if code == "driver" else "xid")
        for n, code in enumerate(codes)
    )
    assert len(alerts(health(), *events)) == 1


def test_a_recovery_action_that_goes_back_to_none_ends_its_alert():
    asked = fault(0, 154)
    asked, over = (
        Record("event", at(n), asked.tags | {"severity": severity}, asked.values)
        for n, severity in enumerate(["critical", "info"])
    )
    assert story(alerts(health(), asked, over)) == [("xid", "firing"), ("xid", "recovered")]


def test_a_reboot_that_the_driver_asks_for_is_not_hidden_by_a_reset_and_is_one_page():
    raised = alerts(health(), fault(0, 48), *polls(range(1, 6), range(4), recovery_action=2))
    assert [alert.values["action"] for alert in raised] == ["reset_gpu", "reboot_node"]


def test_a_state_that_gets_worse_is_never_without_an_alert():
    records = polls(range(5), [0], recovery_action=3) + polls(range(5, 9), [0], recovery_action=4)
    raised = alerts(health(), *records)
    assert [(a.tags["severity"], a.values.get("reason")) for a in raised] == [
        ("warning", None),
        ("critical", None),
        ("warning", "superseded"),
    ]


def test_a_gpu_that_is_still_lost_after_a_reboot_needs_support():
    records = [*down(range(5), [0]), control(100, "boot"), *down(range(101, 110), [0])]
    raised = alerts(health(), *records)
    assert [a.values.get("reason") or a.values["action"] for a in raised] == [
        "reboot_node",
        "reset",
        "contact_support",
    ]


@pytest.mark.parametrize("end", [None, "failed"])
def test_an_amd_reset_that_does_not_end_well_pages(end):
    ending = [fault(20, end, event="gpu_reset")] if end else []
    records = [fault(0, "begun", event="gpu_reset"), *down(range(20), [0]), *ending]
    [page] = alerts(health(), *records, *down(range(21, 200), [0]))
    assert (page.tags["rule"], page.time_us) == (
        ("gpu_reset", at(20)) if end else ("gpu_lost", at(122))
    )


@pytest.mark.parametrize(("every", "fires"), [(2, True), (5, True), (20, False)])
def test_a_slowdown_that_comes_and_goes_counts_by_its_share_of_the_time(every, fires):
    samples = (sample(t, clock_event_reasons=0x40 * (t % every == 0)) for t in range(1800))
    assert story(alerts(health(), *samples)) == [("slowdown", "firing")] * fires


def test_a_gpu_that_is_lost_every_two_minutes_stops_paging():
    raised = alerts(health(), *(sample(t, up=int(t % 120 > 5)) for t in range(1200)))
    assert [alert.values["state"] for alert in raised] == ["firing", "resolved", "firing"]
    assert "comes and goes" in raised[-1].values["message"]


def test_one_burst_of_corrected_errors_is_no_storm_and_a_trickle_does_not_keep_one_going():
    burst = [sample(t, ecc_correctable_errors=50_000 * (t > 5)) for t in range(0, 600, 5)]
    assert alerts(health(), *burst) == []
    storm = [sample(t, ecc_correctable_errors=100 * min(t, 300) + t) for t in range(0, 1500, 5)]
    assert story(alerts(health(), *storm)) == [("ecc_storm", "firing"), ("ecc_storm", "quiet")]


def test_link_errors_from_a_day_without_samples_are_no_rate():
    samples = [sample(0, nvlink_crc_flit_errors=0), sample(86400, nvlink_crc_flit_errors=9000)]
    assert alerts(health(), *samples) == []


@pytest.mark.parametrize(
    ("mask", "severity"),
    [
        (0xAA, None),
        (0x1AA, None),
        (0x80, None),
        (0xA9, "warning"),
        (0x9A, "critical"),
        (0x5AA, "critical"),
    ],
)
def test_the_fabrics_health_mask(mask, severity):
    raised = alerts(health(), *polls(range(15), [0], fabric_state=3, fabric_health_mask=mask))
    assert [alert.tags["severity"] for alert in raised] == [severity] * bool(severity)


def links(seconds, gpus, up, **more):
    return polls(seconds, gpus, interconnect_links_up=up, interconnect_links_down=18 - up, **more)


def test_links_that_a_lost_gpu_took_down_get_their_time_to_start_after_the_reboot():
    lost = [*links(range(5), [0, 1], 18), fault(5, 79, gpu=1), *links(range(6, 60), [0], 12)]
    booting = [control(100, "boot"), *links(range(101, 160), [0, 1], 0), *links([160], [0, 1], 18)]
    assert story(alerts(health(), *lost, *booting)) == [("xid", "firing"), ("xid", "reset")]


def test_gpus_that_join_the_fabric_one_by_one_page_no_more():
    records = [
        sample(t, gpu, fabric_state=3 if t > 400 + 20 * gpu else 2)
        for t in range(0, 700, 5)
        for gpu in range(8)
    ]
    assert story(alerts(health(), *records)) == [("fabric", "firing"), ("fabric", "recovered")]


def test_a_link_that_comes_and_goes_is_one_alert():
    records = [one for t in range(400) for one in links([t], [0], 17 if t % 40 >= 20 else 18)]
    assert story(alerts(health(), *records)) == [("link_down", "firing")]


@pytest.mark.parametrize(
    ("values", "rule"),
    [
        ({"fabric_state": 2}, "fabric"),
        ({"recovery_action": 2}, "recovery_action"),
        ({"up": 0}, "driver_hung"),
    ],
)
def test_a_fault_that_a_reboot_has_not_mended_no_longer_asks_for_one(values, rule):
    before, after = (polls(range(t, t + 400, 5), range(3), **values) for t in (5, 1000))
    raised = alerts(health(), *polls([0], range(3)), *before, control(999, "boot"), *after)
    assert [(a.tags["rule"], a.values.get("reason") or a.values["action"]) for a in raised] == [
        (rule, "reboot_node"),
        (rule, "reset"),
        (rule, "contact_support"),
    ]


def test_a_missing_gpus_other_alerts_give_way_to_gpu_missing():
    missing = Record("event", at(9), tags(1, event="inventory", code="missing"), {"gpus": 1})
    raised = alerts(health(), sample(0, 1, row_remap_failed=1), missing, *polls(range(10, 20), [0]))
    assert story(raised)[1:] == [("gpu_missing", "firing"), ("row_remap_failed", "superseded")]


@pytest.mark.parametrize(("persistence", "ends"), [(0, False), (1, True)])
def test_an_error_count_that_starts_again_never_lets_its_xid_page(persistence, ends):
    def counts(seconds, errors):
        return polls(seconds, [0], ecc_uncorrectable_errors=errors, persistence_mode=persistence)

    records = [*counts([0], 0), *counts([1], 1), fault(2, 48), *counts(range(100, 200, 5), 0)]
    assert story(alerts(health(), *records))[1:] == [("ecc_uncorrectable", "reset")] * ends


def test_a_new_uncorrectable_error_supersedes_the_warning_of_old_ones():
    raised = alerts(health(), *(sample(n, ecc_uncorrectable_errors=3 + n) for n in range(2)))
    assert [(a.tags["severity"], a.values.get("reason")) for a in raised] == [
        ("warning", None),
        ("critical", None),
        ("warning", "superseded"),
    ]


def test_a_sum_over_links_that_loses_its_worst_link_and_gets_it_back_has_not_grown():
    counts = [520, *[20] * 20, 520]
    assert (
        alerts(health(), *(sample(5 * n, nvlink_rx_errors=c) for n, c in enumerate(counts))) == []
    )


def test_errors_while_links_are_trained_do_not_count():
    records = [links([t], [0], 18 * (t == 9), nvlink_rx_errors=t)[0] for t in range(10)]
    assert alerts(health(), *records) == []


def test_two_bursts_of_corrected_errors_are_no_storm():
    bursts = (sample(t, ecc_correctable_errors=9000 * ((t > 5) + (t > 125))) for t in range(400))
    assert alerts(health(), *bursts) == []
