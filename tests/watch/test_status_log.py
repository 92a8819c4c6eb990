"""Which unreadable fields leave the agent blind to a fault."""

import pytest

from gpustream.watch.status_log import StatusLog


@pytest.mark.parametrize(
    ("field", "statuses", "is_blind"),
    [
        ("ecc_uncorrectable_errors", ["unsupported"], False),
        ("ecc_uncorrectable_errors", ["ok", "unsupported"], True),
        ("recovery_action", ["ok", "unsupported"], True),
        ("recovery_action", ["ok", "unsupported", "ok"], False),
        ("fabric_state", ["ok", "unsupported"], True),
        ("row_remap_pending", ["ok", "unsupported"], False),  # as when MIG is turned on
        ("row_remap_pending", ["ok", "failed"], True),
        ("power_watts", ["ok", "failed"], False),
    ],
)
def test_a_health_field_that_stops_is_a_blind_spot(field, statuses, is_blind):
    notices = StatusLog("nvml")
    for status in statuses:
        notices._unsaid("gpu", {field: status})
    assert bool(notices.failing) == is_blind
    notices.note_release()
    notices._unsaid("gpu", {field: "unsupported"})
    assert not notices.failing
