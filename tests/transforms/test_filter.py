import pytest

from gpustream.events import CONTROL_EVENTS, info_event
from gpustream.records import Record
from tests.support.records import alert, sample, tags, transform

RECORDS = [
    sample(0, up=1, power_watts=1.0, pcie_replays=2),
    sample(0, gpu=1, up=1, power_watts=3.0),
    alert(0),
]
FIRST, SECOND, ALERT = (
    "0:up,power_watts,pcie_replays",
    "1:up,power_watts",
    "0:alert_id,state,message",
)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("keep: {fields: ['p*']}", [FIRST, SECOND, ALERT]),
        ("keep: {fields: [errors]}", ["0:up,pcie_replays", "1:up", ALERT]),
        ("drop: {fields: [DCGM_FI_DEV_POWER_USAGE]}", ["0:up,pcie_replays", "1:up", ALERT]),
        ("keep: {tags: {index: 1}}", [SECOND]),
        ("keep: {tags: {index: [0, 1], id: 'GPU-*'}}", [FIRST, SECOND, ALERT]),
        ("keep: {tags: {rule: '*'}}", [ALERT]),
        ("drop: {tags: {index: 0}}", [SECOND]),
        ("drop: {tags: {index: 1}, fields: [up]}", [FIRST, "1:power_watts", ALERT]),
        ("keep: {tags: {index: 0}, fields: ['p*']}, drop: {fields: ['*s']}", ["0:up", ALERT]),
        ("drop: {fields: ['*']}", ["0:up", "1:up", ALERT]),
        ("keep: {tags: {vendor: nvidia}}", [ALERT]),
        ("keep: {tags: {severity: warning}}", []),
    ],
)
def test_filter(options, expected):
    out = transform(f"{{type: filter, {options}}}").process(RECORDS)
    assert [f"{r.tags['index']}:{','.join(r.values)}" for r in out] == expected


@pytest.mark.parametrize("options", ["keep: {tags: {index: 5}}", "drop: {tags: {host: '*'}}"])
def test_control_events_pass_every_filter(options):
    events = [info_event(1, name, tags(), "", {}) for name in sorted(CONTROL_EVENTS)]
    fault = info_event(1, "xid", tags(), "", {})
    assert transform(f"{{type: filter, {options}}}").process([*events, fault]) == events


def test_a_process_with_none_of_the_fields_leaves_no_series_behind():
    process = Record("sample", 1, tags(parent="GPU-0"), {"up": 1, "process_memory_bytes": 5})
    assert transform("{type: filter, keep: {fields: [power_watts]}}").process([process]) == []
