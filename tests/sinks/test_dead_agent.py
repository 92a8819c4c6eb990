"""The shipped Prometheus rules, which tell of an agent that has died."""

import json
import signal
import subprocess

import pytest
import yaml

from tests.support import prerequisites
from tests.support.logs import append, xid
from tests.support.servers import Alertmanager, Prometheus, free_port
from tests.support.waiting import eventually

RULES = prerequisites.ROOT / "deploy/prometheus/gpustream-rules.yaml"


def test_a_killed_agent_pages_and_its_fault_goes_on_firing(start, receiver, tmp_path):
    def pages():
        alerts = [alert for body in receiver.bodies for alert in body["alerts"]]
        return {(a["labels"]["alertname"], a["labels"]["severity"], a["status"]) for a in alerts}

    (log := tmp_path / "kern.log").touch()
    append(log, xid(119))
    address = f"127.0.0.1:{free_port()}"
    # A scrape times out after 200 ms, so with no wait an agent that only stalls would page too.
    (tmp_path / "rules.yaml").write_text(RULES.read_text().replace("for: 10m", "for: 3s"))
    (tmp_path / "am").mkdir()
    alertmanager = Alertmanager(tmp_path / "am", receiver.url)
    prometheus = Prometheus(tmp_path, {"any": {"static_configs": [{"targets": [address]}]}})
    settings = json.loads((tmp_path / "prometheus.yml").read_text())
    settings["global"]["evaluation_interval"] = "200ms"
    settings["rule_files"] = ["rules.yaml"]
    pagers = [{"static_configs": [{"targets": [f"127.0.0.1:{alertmanager.port}"]}]}]
    settings["alerting"] = {"alertmanagers": pagers}
    (tmp_path / "prometheus.yml").write_text(json.dumps(settings))
    with alertmanager, prometheus:
        agent = start(
            sources=[{"type": "kernel_log", "path": log, "from": "start"}],
            transforms=[{"type": "health"}],
            sinks=[
                {"type": "alertmanager", "url": alertmanager.url},
                {"type": "prometheus", "listen": address},
            ],
        )
        agent.wait_for(lambda: prometheus.query('gpustream_alerts{severity="critical"} == 1'))
        assert eventually(pages) == {("xid", "critical", "firing")}
        agent.stop(signal.SIGKILL)
        eventually(lambda: len(pages()) > 1)
        assert pages() == {("xid", "critical", "firing"), ("agent_silent", "critical", "firing")}


@pytest.mark.parametrize(
    ("up", "critical_alerts", "expected"),
    [
        pytest.param("1x2000", "0x2000", {"1h": None, "5d": None}, id="healthy"),
        pytest.param("1x4 0 0 1x100", "0x4 stale _ 0x100", {"30m": None, "35m": None}, id="reboot"),
        pytest.param("1x4 0x2000", "_", {"1h": None}, id="another program"),
        pytest.param("1x4 0x2000", "1 0x3 stale", {"1h": "warning", "5d": "warning"}, id="dead"),
        pytest.param("1x4 0x2000", "1x4 stale", {"1h": "critical", "5d": "critical"}, id="faulty"),
        pytest.param(
            "1x4 0x9 1x9", "1x4 stale _x9 1x9", {"1h": "critical", "80m": None}, id="back"
        ),
    ],
)
def test_the_rules_over_days(tmp_path, up, critical_alerts, expected):
    """The series are in promtool's notation, with a value every five minutes."""
    target = 'job="gpus", instance="n1:9401"'
    series = {f"up{{{target}}}": up}
    series[f'gpustream_alerts{{{target}, severity="critical"}}'] = critical_alerts
    rules = yaml.safe_load(RULES.read_text())["groups"][0]["rules"]
    annotations = {
        rule["labels"]["severity"]: {
            name: text.replace("{{ $labels.instance }}", "n1:9401")
            for name, text in rule["annotations"].items()
        }
        for rule in rules
        if rule["alert"] == "agent_silent"
    }
    checks = []
    for moment, severity in expected.items():
        labels = {"job": "gpus", "instance": "n1:9401", "severity": severity}
        alerts = [{"exp_labels": labels, "exp_annotations": annotations.get(severity)}]
        checks.append(
            {
                "eval_time": moment,
                "alertname": "agent_silent",
                "exp_alerts": alerts * bool(severity),
            }
        )
    case = {
        "interval": "5m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "alert_rule_test": checks,
    }
    plan = {"rule_files": [str(RULES)], "evaluation_interval": "5m", "tests": [case]}
    (path := tmp_path / "plan.yaml").write_text(json.dumps(plan))
    command = [prerequisites.program("promtool"), "test", "rules", path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
