import pytest

from tests.support.records import alert, sample, transform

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
        ("keep: {fields: ['p*']}", ["0:power_watts,pcie_replays", "1:power_watts", ALERT]),
        ("keep: {fields: [errors]}", ["0:pcie_replays", ALERT]),
        ("drop: {fields: [DCGM_FI_DEV_POWER_USAGE]}", ["0:up,pcie_replays", "1:up", ALERT]),
        ("keep: {tags: {index: 1}}", [SECOND]),
        ("keep: {tags: {index: [0, 1], id: 'GPU-*'}}", [FIRST, SECOND, ALERT]),
        ("keep: {tags: {rule: '*'}}", [ALERT]),
        ("drop: {tags: {index: 0}}", [SECOND]),
        ("drop: {tags: {index: 1}, fields: [up]}", [FIRST, "1:power_watts", ALERT]),
        ("keep: {tags: {index: 0}, fields: ['p*']}, drop: {fields: ['*s']}", [ALERT]),
    ],
)
def test_filter(options, expected):
    out = transform(f"{{type: filter, {options}}}").process(RECORDS)
    assert [f"{r.tags['index']}:{','.join(r.values)}" for r in out] == expected
