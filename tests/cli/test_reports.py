"""Tests that the tables of `alerts` and `job` explain in words what records give as codes."""

import msgspec
import pytest
from click.testing import CliRunner

from gpustream.alerts.record import resolution, resolved_values
from gpustream.cli import job_report
from gpustream.cli.client import Client
from gpustream.cli.main import main
from gpustream.records import Record

TAGS = {"host": "n1", "entity": "gpu", "id": "GPU-0", "severity": "critical", "rule": "xid"}
MESSAGE = "Xid 79: GPU has fallen off the bus; check its power"
FIRING = Record("alert", 10**15, TAGS, {"alert_id": "ab12", "state": "firing", "message": MESSAGE})
REBOOTED = resolution(FIRING, 2 * 10**15, "reset", "the node has rebooted")


@pytest.fixture
def alerts_table(monkeypatch):
    """Return a function that gives the rows which `alerts` prints for these records."""

    def rows(records, *flags):
        answer = {"alerts": msgspec.to_builtins(records), "blind": []}
        monkeypatch.setattr(Client, "ask", lambda client, route: answer)
        result = CliRunner().invoke(main, ["alerts", "--socket", "unused.sock", *flags])
        assert result.exit_code == 0, result.output
        return result.output.splitlines()[1:]

    return rows


@pytest.mark.parametrize(
    ("last", "ending"),
    [
        (REBOOTED, "the node has rebooted"),
        (
            resolution(FIRING, 0, "cleared", "cleared by ann; see her note"),
            "cleared by ann; see her note",
        ),
        (
            REBOOTED.with_values(resolved_values(FIRING.values, "recovered", "it is cool", True)),
            "it is cool",
        ),
        (REBOOTED.with_values(REBOOTED.values | {"message": "changed; it is back"}), "it is back"),
        (REBOOTED.with_values(FIRING.values | {"state": "resolved", "reason": "quiet"}), "quiet"),
    ],
)
def test_the_history_says_how_an_alert_ended(alerts_table, last, ending):
    [row] = alerts_table([FIRING, last], "--history")
    assert row.endswith(f"  {MESSAGE}; ended: {ending}")


def test_a_resolution_whose_firing_has_left_the_history_is_explained_once(alerts_table):
    [row] = alerts_table([REBOOTED], "--history")
    assert row.endswith(f"  {MESSAGE}; the node has rebooted")


def test_an_alert_that_has_fired_before_says_so(alerts_table):
    again = FIRING.with_values(FIRING.values | {"alert_id": "cd34", "earlier": 2})
    first, second = alerts_table([FIRING, REBOOTED, again], "--history")
    assert "before" not in first and "still firing" not in first
    assert "still firing" in second
    for row in (second, *alerts_table([again])):
        assert row.endswith(f"{MESSAGE} (has fired 2 times before)")


@pytest.mark.parametrize(
    ("reason", "state"),
    [
        ("stopped", "ended"),
        ("reboot", "ended (the node rebooted)"),
        ("from_a_newer_agent", "ended (from_a_newer_agent)"),
    ],
)
def test_a_job_says_how_it_ended(reason, state):
    values = {"state": "ended", "reason": reason, "start_us": 10**15, "duration_seconds": 90.0}
    job = Record("job", 10**15, {"host": "n1", "entity": "job", "id": "7"}, values)
    assert job_report.usage_report([job]).splitlines()[0].endswith(f", {state} after 1m30s")
