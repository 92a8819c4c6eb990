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
        ("row_remap_pending", ["ok", "unsupported"], False),  # MIG may have been turned on.
        ("row_remap_pending", ["ok", "failed"], True),
        ("power_watts", ["ok", "failed"], False),
    ],
)
def test_a_health_field_that_stops_is_a_blind_spot(field, statuses, is_blind):
    status_log = StatusLog("nvml")
    for status in statuses:
        status_log._note_statuses("gpu", {field: status})
    assert bool(status_log.failing) == is_blind
    status_log.note_release()
    status_log._note_statuses("gpu", {field: "unsupported"})
    assert not status_log.failing
