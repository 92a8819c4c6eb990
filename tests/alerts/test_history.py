"""The alert history is bounded, and keeps what matters most."""

from gpustream.alerts.history import MOST_PER_DEVICE, AlertHistory
from tests.support.records import alert


def test_warnings_do_not_push_a_critical_alert_out_of_the_history():
    history, critical = AlertHistory(), [alert(0), alert(1, state="resolved")]
    for record in critical:
        history.add(record)
    for number in range(2, 400):
        for state in ("firing", "resolved"):
            history.add(alert(number, "warning", state, alert_id=f"w{number}"))
    assert len(history.records()) == MOST_PER_DEVICE
    assert history.records()[:2] == critical
