"""Runs the shipped Alertmanager route, the chart's fault rule and the dashboard for Prometheus."""

import json

import yaml

from tests.support.agent import gpustream
from tests.support.prerequisites import ROOT
from tests.support.receiver import Receiver
from tests.support.servers import Alertmanager, Prometheus, fetch, free_port
from tests.support.waiting import eventually


def test_the_route_sends_each_alert_where_its_action_and_labels_say(start, tmp_path):
    text = (ROOT / "deploy/alertmanager/alertmanager.yml").read_text()
    with Receiver() as receiver:
        for host in ("hooks.slack.com", "tickets.example.com", "events.pagerduty.com"):
            text = text.replace(f"https://{host}", receiver.url)
        alertmanager = Alertmanager(tmp_path, "")
        (tmp_path / "alertmanager.yml").write_text(
            text.replace("group_wait: 30s", "group_wait: 0s")
        )
        busy = {"field": "up", "above": 0, "tags": {"index": "0"}}
        rules = [
            busy | {"name": "worn", "severity": "critical", "action": "contact_support"},
            busy | {"name": "ours", "labels": {"team": "vision"}, "message": "<!channel> hi"},
            busy | {"name": "warm", "runbook_url": "https://wiki.test/warm"},
            busy | {"name": "note", "severity": "info"},
        ]
        with alertmanager:
            agent = start(
                host="n1",
                sources=[{"type": "simulated"}],
                transforms=[{"type": "threshold", "rules": rules}],
                sinks=[{"type": "alertmanager", "url": alertmanager.url}],
            )
            agent.wait_for(lambda: len({request.path for request in receiver.requests}) == 4)
        got = {
            request.path: body
            for request, body in zip(receiver.requests, receiver.bodies, strict=False)
        }
    assert got["/gpus"]["groupLabels"]["action"] == "contact_support"
    assert got["/v2/enqueue"]["payload"]["summary"] == (
        "[simulated] n1 gpu 0: up is 1, above 0. What to do: contact the hardware's vendor, as it "
        "may need a repair."
    )
    [chat], [team] = (got[f"/services/{name}"]["attachments"] for name in ("CHAT", "VISION"))
    assert (chat["title"].strip(), chat["title_link"]) == (
        "[FIRING] warning warm",
        "https://wiki.test/warm",
    )
    assert team["text"].strip() == "[simulated] n1 gpu 0: &lt;!channel&gt; hi"


def test_each_query_of_the_dashboard_and_the_fault_rule_give_results(start, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    faults = [{"at": "3s", "xid": 48, "gpu": 1}]
    agent = start(
        host="n1",
        sources=[{"type": "simulated", "count": 2, "interval": "100ms", "faults": faults}],
        transforms=[{"type": "health"}, {"type": "jobs"}],
        sinks=[{"type": "prometheus", "listen": address}, {"type": "stdout"}],
    )
    prometheus = Prometheus(tmp_path, {"any": {"static_configs": [{"targets": [address]}]}})
    settings = json.loads((tmp_path / "prometheus.yml").read_text())
    settings["global"]["evaluation_interval"] = "200ms"
    settings["rule_files"] = [str(ROOT / "deploy/helm/gpustream/files/*.yaml")]
    (tmp_path / "prometheus.yml").write_text(json.dumps(settings))
    dashboard = json.loads((ROOT / "deploy/grafana/dashboards/gpus-prometheus.json").read_text())
    with prometheus:
        agent.wait_for_samples(2)
        assert gpustream("job", "start", "7", "--gpus", "0").returncode == 0
        results = {}
        for panel in dashboard["panels"]:
            [target] = panel["targets"]
            query = target["expr"].replace("$instance", ".*").replace("$__rate_interval", "1m")
            results[panel["title"], panel["type"]] = eventually(lambda q=query: prometheus.query(q))
        [(alert, _)] = eventually(lambda: prometheus.query('ALERTS{alertstate="firing",code="48"}'))
        # A scrape that times out hides every series until the next one.
        assert eventually(lambda: prometheus.query("gpustream_alerts"))[0][0]["instance"] == address
    assert (results["GPUs up", "stat"], results["GPUs down", "stat"]) == ([({}, 2)], [({}, 0)])
    assert [series for series, _ in results["Utilisation by job", "timeseries"]] == [
        {"job_id": "7"}
    ]
    assert alert.items() >= {"alertname": "gpustream_fault", "action": "reset_gpu"}.items()


def test_the_chart_has_the_shipped_rules():
    names = "prometheus/gpustream-rules.yaml", "helm/gpustream/files/agent-rules.yaml"
    shipped, in_chart = (yaml.safe_load((ROOT / "deploy" / name).read_text()) for name in names)
    assert in_chart == shipped, "run `make manifest`"


def test_an_agent_whose_gpus_cannot_be_read_says_that_it_is_blind(start, nvml):
    address = f"127.0.0.1:{free_port()}"
    nvml.healthy()
    agent = start(
        sources=[{"type": "nvml", "interval": "100ms"}],
        transforms=[{"type": "health"}],
        sinks=[{"type": "prometheus", "listen": address}, {"type": "stdout"}],
    )
    agent.wait_for_samples(3)
    agent.wait_for(lambda: b"\ngpustream_blind 0" in fetch(f"http://{address}/metrics"))
    assert gpustream("release").returncode == 0
    agent.wait_for(lambda: b"\ngpustream_blind 1" in fetch(f"http://{address}/metrics"))
