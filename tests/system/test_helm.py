"""Installs the chart on a real API server, and runs its pipelines with its own service account.

There is no kubelet, so the tests run the agent themselves, beside a stand-in for the pod resources.
"""

import base64
import json
import os
import subprocess
import time
import urllib.error
from pathlib import Path

import pytest
import yaml

from tests.guides.walkthrough import HOST, Walkthrough
from tests.standins.kubelet import Kubelet
from tests.standins.nvml import address, uuid
from tests.support.agent import gpustream, json_lines
from tests.support.logs import append, xid
from tests.support.prerequisites import ROOT, kubernetes_program
from tests.support.servers import fetch, free_port, unique_name
from tests.support.waiting import eventually
from tests.system.kubernetes import ADMIN, write_token_kubeconfig

CHART = ROOT / "deploy/helm/gpustream"
READY = {"type": "Ready", "status": "True", "reason": "KubeletReady"}


class Release:
    """This is one installation of the chart, in a namespace and with a node of its own."""

    def __init__(self, api, folder, name):
        self.api, self.folder, self.name = api, folder, name
        self.node, self.metrics = name, f"127.0.0.1:{free_port()}"
        self.kubelet = Kubelet(folder / "kubelet.sock")

    def helm(self, *arguments):
        command = [kubernetes_program("helm"), *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def install(self, **values):
        (self.folder / "values.json").write_text(json.dumps(values))
        place = "--namespace", self.name, "--create-namespace"
        names = "--set", f"fullnameOverride={self.name}", "--values", self.folder / "values.json"
        self.helm("upgrade", "--install", self.name, CHART, *place, *names)

    def get(self, kind, name=None, group="/api/v1"):
        return self.api.ask("GET", f"{group}/namespaces/{self.name}/{kind}/{name or self.name}")

    def add_node(self):
        self.api.ask(
            "POST",
            "/api/v1/nodes",
            {"metadata": {"name": self.node}, "status": {"conditions": [READY]}},
        )

    def add_pod(self, name, **metadata):
        spec = {"containers": [{"name": "main", "image": "x"}], "serviceAccountName": self.name}
        pod = {"metadata": {"name": name, **metadata}, "spec": spec}
        return self.api.ask("POST", f"/api/v1/namespaces/{self.name}/pods", pod)["metadata"]["uid"]

    def pipeline(self):
        """Return the chart's pipeline, with this machine's paths and the pod's credentials."""
        tokens = f"/api/v1/namespaces/{self.name}/serviceaccounts/{self.name}/token"
        (self.folder / "token").write_text(
            self.api.ask("POST", tokens, {"spec": {}})["status"]["token"]
        )
        pipeline = yaml.safe_load(self.get("configmaps")["data"]["node.yaml"])
        (self.folder / "kern.log").touch()
        account = {"service_account": self.folder}
        changes = {
            "auto": {"type": "nvml", "interval": "200ms"},
            "kernel_log": {"path": self.folder / "kern.log"},
            "rdma": {"sysfs": self.folder},
            "jobs": {"kubelet": self.kubelet.socket, "interval": "200ms"} | account,
            "prometheus": {"listen": self.metrics},
            "kubernetes": {"interval": "300ms"} | account,
        }
        for role in ("sources", "sinks"):
            pipeline[role] = [each | changes.get(each["type"], {}) for each in pipeline[role]]
        return pipeline | {"host": self.node, "state_dir": "state"}

    def conditions(self):
        found = self.api.ask("GET", f"/api/v1/nodes/{self.node}")["status"]["conditions"]
        return {each["type"]: each for each in found}

    def problem(self, status):
        condition = self.conditions().get("GPUProblem", {})
        return condition if condition.get("status") == status else None

    def events(self, name):
        query = f"fieldSelector=involvedObject.name={name}"
        return self.api.ask("GET", f"/api/v1/events?{query}")["items"]

    def rights(self):
        try:
            role = self.api.ask(
                "GET", f"/apis/rbac.authorization.k8s.io/v1/clusterroles/{self.name}"
            )
        except urllib.error.HTTPError as error:
            error.close()
            return set()
        return {(verb, *rule["resources"]) for rule in role["rules"] for verb in rule["verbs"]}


@pytest.fixture
def release(api, tmp_path, monkeypatch):
    api.authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    write_token_kubeconfig(tmp_path, api, ADMIN)
    (tmp_path / "kubeconfig").chmod(0o600)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(api.port))
    release = Release(api, tmp_path, unique_name())
    with release.kubelet:
        yield release


def test_the_manifest_is_what_the_chart_renders(release):
    values = ROOT / "deploy/kubernetes/values.yaml"
    rendered = release.helm("template", "gpustream", CHART, "-n", "gpustream", "-f", values)
    shipped = (ROOT / "deploy/kubernetes/gpustream.yaml").read_text()
    assert list(yaml.safe_load_all(shipped)) == list(yaml.safe_load_all(rendered)), (
        "run `make manifest`"
    )


@pytest.mark.parametrize(
    "setting",
    [
        "basicAuth.users.a=b",
        "image.tag=20260101",
        "conditions.severity=Warning",
        "customMetrics=x",
        "arguments={-f,x}",
    ],
)
def test_a_value_that_would_be_ignored_or_break_the_pods_is_refused(release, setting):
    with pytest.raises(AssertionError, match=setting.partition(".")[0].partition("=")[0]):
        release.helm("template", "g", CHART, "--set", setting)


def test_a_users_affinity_keeps_the_pause_for_driver_upgrades(release):
    term = {"matchExpressions": [{"key": "pool", "operator": "Exists"}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    for values in (
        {"affinity": {"nodeAffinity": required}},
        {"affinity": {}, "nodeSelector": {"a": "b"}},
    ):
        release.install(**values)
        pod = release.get("daemonsets", group="/apis/apps/v1")["spec"]["template"]["spec"]
        [terms] = (each["nodeSelectorTerms"] for each in pod["affinity"]["nodeAffinity"].values())
        assert len(terms) == 2 and all("paused-for-driver-upgrade" in str(each) for each in terms)
        assert ("pool" in str(terms)) == bool(values["affinity"])


def test_each_right_comes_only_with_its_feature(release):
    nothing = {"conditions": {"enabled": False}, "kubernetes": {"enablePodUID": False}}
    release.install(**nothing)
    assert release.rights() == set()
    pod = release.get("daemonsets", group="/apis/apps/v1")["spec"]["template"]["spec"]
    assert pod["automountServiceAccountToken"] is False
    release.install(**nothing, nodeAnnotations={"enabled": True}, kubernetesDRA={"enabled": True})
    assert release.rights() == {("get", "nodes"), ("patch", "nodes"), ("list", "resourceslices")}
    release.install(conditions={"enabled": True})
    assert release.rights() == {
        ("get", "nodes"),
        ("patch", "nodes/status"),
        ("create", "events"),
        ("get", "pods"),
    }


@pytest.mark.parametrize(
    ("labels", "is_chosen"),
    [
        ({}, True),
        ({"deploy.client": "true", "deploy.device-plugin": "true"}, True),
        ({"deploy.client": "paused-for-driver-upgrade"}, False),
        ({"deploy.device-plugin": "paused-for-driver-upgrade"}, False),
        ({"present": "false"}, False),
    ],
)
def test_the_agent_leaves_a_node_for_a_driver_upgrade(api, labels, is_chosen):
    objects = yaml.safe_load_all((ROOT / "deploy/kubernetes/gpustream.yaml").read_text())
    [pod] = [each["spec"]["template"]["spec"] for each in objects if each["kind"] == "DaemonSet"]
    [required] = pod["affinity"]["nodeAffinity"].values()
    labels = {f"nvidia.com/gpu.{key}": text for key, text in ({"present": "true"} | labels).items()}
    api.ask(
        "POST", "/api/v1/nodes", {"metadata": {"name": (name := unique_name()), "labels": labels}}
    )
    forms = {"In": "{}+in+({})", "NotIn": "{}+notin+({})", "Exists": "{}", "DoesNotExist": "!{}"}
    chosen = set()
    for term in required["nodeSelectorTerms"]:
        tests = term["matchExpressions"]
        selector = ",".join(
            forms[t["operator"]].format(t["key"], ",".join(t.get("values", ()))) for t in tests
        )
        nodes = api.ask("GET", f"/api/v1/nodes?labelSelector={selector}")["items"]
        chosen |= {node["metadata"]["name"] for node in nodes}
    assert (name in chosen) == is_chosen


def test_the_condition_and_events_follow_a_fault(release, start, nvml):
    nvml.healthy()
    release.install()
    release.add_node()
    owner = {
        "apiVersion": "kubeflow.org/v1",
        "kind": "PyTorchJob",
        "name": "llm",
        "uid": "u",
        "controller": True,
    }
    uid = release.add_pod("worker-0", ownerReferences=[owner])
    release.add_pod("bystander")
    release.kubelet.grants = [
        (release.name, pod, "main", "nvidia.com/gpu", uuid(index))
        for index, pod in enumerate(["bystander", "worker-0"])
    ]
    agent = start(**release.pipeline())
    assert agent.wait_for(lambda: release.problem("False"))["reason"] == "NoFault"
    checked = gpustream("validate", "--connect", release.folder / "pipeline.yaml").stdout
    assert "it may write the condition and Events of the node" in checked
    assert release.events(release.node) == []

    append(release.folder / "kern.log", xid(48, address(1)[:-2]))
    first = agent.wait_for(lambda: release.problem("True"))
    assert (first["reason"], first["message"][:17]) == ("Xid48", "action=reset_gpu:")
    [on_pod] = agent.wait_for(lambda: release.events("worker-0"))
    assert (on_pod["type"], on_pod["reason"], on_pod["involvedObject"]["uid"]) == (
        "Warning",
        "Xid48",
        uid,
    )
    assert release.events("bystander") == []
    [alert] = agent.wait_for(lambda: agent.records("alert"))
    assert (
        alert["tags"].items()
        >= {"pod_uid": uid, "pod_owner": "llm", "pod_owner_kind": "PyTorchJob"}.items()
    )

    # Neither a second fault nor a restart may make a remediation controller's wait start again.
    time.sleep(1.1)
    append(release.folder / "kern.log", xid(79, address(2)[:-2]))
    agent.wait_for(lambda: "action=reboot_node" in release.problem("True")["message"])
    assert agent.stop() == 0
    agent = start(**release.pipeline())
    time.sleep(1.1)
    ids = [
        each["values"]["alert_id"]
        for each in agent.wait_for(lambda: json_lines(gpustream("alerts", "--json").stdout))
    ]
    assert release.problem("True")["lastTransitionTime"] == first["lastTransitionTime"]

    assert gpustream("clear", *ids).returncode == 0
    assert (
        agent.wait_for(lambda: release.problem("False"))["lastTransitionTime"]
        > first["lastTransitionTime"]
    )
    reasons = ["Xid48", "Xid48Resolved", "Xid79", "Xid79Resolved"]
    agent.wait_for(
        lambda: sorted(each["reason"] for each in release.events(release.node)) == reasons
    )
    assert gpustream("reload").returncode == 0
    assert release.problem("False")
    assert gpustream("release").returncode == 0
    assert agent.wait_for(lambda: release.problem("Unknown"))["reason"] == "CannotSeeGPUs"
    assert gpustream("resume").returncode == 0
    agent.wait_for(lambda: release.problem("False"))
    assert agent.stop() == 0
    assert release.problem("Unknown")["reason"] == "AgentStopped"
    assert release.conditions()["Ready"].items() >= READY.items()


def test_a_cordoned_node_keeps_its_pages_until_it_is_uncordoned(release, start, nvml, receiver):
    def cordon(is_cordoned):
        release.api.ask(
            "PATCH", f"/api/v1/nodes/{release.node}", {"spec": {"unschedulable": is_cordoned}}
        )

    nvml.healthy()
    release.install(
        silenceWhenCordoned=True, pipeline={"sinks": [{"type": "webhook", "url": receiver.url}]}
    )
    release.add_node()
    cordon(True)
    pipeline = release.pipeline()
    pipeline["sources"][1]["from"] = "start"
    append(release.folder / "kern.log", xid(48, address(1)[:-2]))
    agent = start(**pipeline)
    agent.wait_for(lambda: release.problem("True"))
    assert "the node is cordoned" in gpustream("silence", "--list").stdout
    assert b'silenced="true"' in fetch(f"http://{release.metrics}/metrics")
    assert receiver.bodies == []
    cordon(False)
    assert agent.wait_for(lambda: receiver.bodies)[0]["tags"]["code"] == "48"


def test_dra_labels_and_health_under_dcgm_exporters_names(release, start, nvml):
    nvml.healthy()
    counters = (
        "# Ours\nDCGM_FI_DEV_GPU_TEMP, gauge, Heat\nDCGM_EXP_GPU_HEALTH_STATUS, gauge, Health\n"
    )
    labels = {"enablePodLabels": True, "podLabelAllowlistRegex": ["^app", "^gpu$"]}
    release.install(
        metrics={"dialect": "dcgm"},
        customMetrics=counters,
        kubernetesDRA={"enabled": True},
        kubernetes=labels,
    )
    release.add_node()
    owner = {
        "apiVersion": "apps/v1",
        "kind": "ReplicaSet",
        "name": "api-7f9",
        "uid": "u",
        "controller": True,
    }
    own = {"app.kubernetes.io/name": "api", "gpu": "big", "pod-template-hash": "7f9"}
    uid = release.add_pod("api-7f9-x", labels=own, ownerReferences=[owner])
    devices = [{"name": f"gpu-{n}", "attributes": {"uuid": {"string": uuid(n)}}} for n in range(3)]
    pool = {"name": release.node, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "gpu.nvidia.com", "nodeName": release.node, "pool": pool, "devices": devices}
    release.api.ask(
        "POST",
        "/apis/resource.k8s.io/v1/resourceslices",
        {"metadata": {"name": release.name}, "spec": spec},
    )
    release.kubelet.claims = [
        (release.name, "api-7f9-x", "main", "gpu.nvidia.com", release.node, "gpu-2")
    ]
    agent = start(**release.pipeline())
    [started] = agent.wait_for(
        lambda: [r for r in agent.records() if r["tags"].get("event") == "job_start"]
    )
    assert (started["tags"]["pod_owner_kind"], started["tags"]["pod_owner"]) == (
        "Deployment",
        "api",
    )
    append(release.folder / "kern.log", xid(48, address(2)[:-2]))

    def failed():
        lines = fetch(f"http://{release.metrics}/metrics").decode().splitlines()
        return [
            line
            for line in lines
            if line.startswith("DCGM_EXP_GPU") and line.endswith(" 20") and "pod=" in line
        ]

    [line] = agent.wait_for(failed)
    for label in (
        'gpu="2"',
        f'pod_uid="{uid}"',
        'app_kubernetes_io_name="api"',
        'pod_label_gpu="big"',
        'health_watch="MEM"',
    ):
        assert label in line
    assert "template_hash" not in line

    # A pod that is made again under its name, between two looks, is a new job.
    assert agent.stop() == 0
    release.api.ask(
        "DELETE", f"/api/v1/namespaces/{release.name}/pods/api-7f9-x?gracePeriodSeconds=0"
    )
    new_uid = release.add_pod("api-7f9-x")
    agent = start(**release.pipeline())
    agent.wait_for(lambda: new_uid in "".join(map(json.dumps, agent.records())))
    agent.wait_for(lambda: f'pod_uid="{new_uid}"' in "".join(failed()))


def test_the_server_keeps_its_tokens_and_hears_the_agents(release, start, nvml, monkeypatch):
    for kind in ("ServiceMonitor", "PrometheusRule"):
        plural, schema = (
            f"{kind.lower()}s",
            {"type": "object", "x-kubernetes-preserve-unknown-fields": True},
        )
        version = {
            "name": "v1",
            "served": True,
            "storage": True,
            "schema": {"openAPIV3Schema": schema},
        }
        spec = {"group": "monitoring.coreos.com", "scope": "Namespaced", "versions": [version]}
        definition = {
            "metadata": {"name": f"{plural}.monitoring.coreos.com"},
            "spec": spec | {"names": {"kind": kind, "plural": plural}},
        }
        release.api.ask(
            "POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition
        )
    eventually(
        lambda: "prometheusrules" in str(release.api.ask("GET", "/apis/monitoring.coreos.com/v1"))
    )
    values = {name: {"enabled": True} for name in ("server", "serviceMonitor", "prometheusRule")}
    release.install(**values)
    tokens = release.get("secrets", f"{release.name}-server")["data"]
    release.install(**values, podLabels={"team": "a"})
    assert release.get("secrets", f"{release.name}-server")["data"] == tokens
    groups = release.get("prometheusrules", group="/apis/monitoring.coreos.com/v1")["spec"][
        "groups"
    ]
    assert {rule["alert"] for group in groups for rule in group["rules"]} == {
        "agent_silent",
        "agent_blind",
        "gpustream_fault",
    }
    monitor = release.get("servicemonitors", group="/apis/monitoring.coreos.com/v1")["spec"]
    assert (
        release.get("services")["metadata"]["labels"].items()
        >= monitor["selector"]["matchLabels"].items()
    )

    for variable, key in (
        ("GPUSTREAM_AGENT_TOKEN", "agent-token"),
        ("GPUSTREAM_TOKEN", "user-token"),
    ):
        monkeypatch.setenv(variable, base64.b64decode(tokens[key]).decode())
    server = yaml.safe_load(
        release.get("configmaps", f"{release.name}-server")["data"]["server.yaml"]
    )
    server["sources"][0]["listen"] = listen = f"127.0.0.1:{free_port()}"
    start(**server | {"state_dir": release.folder / "server"}).wait_for(
        lambda: gpustream("nodes", "--server", f"http://{listen}").stdout
    )
    assert fetch(f"http://{listen}/sign-in")
    nvml.healthy()
    release.add_node()
    pipeline = release.pipeline()
    pipeline["sinks"][-1]["url"] = f"http://{listen}"
    agent = start(**pipeline)
    agent.wait_for(
        lambda: release.node in gpustream("nodes", "--server", f"http://{listen}").stdout
    )
    assert b"/metrics" in fetch(f"http://{release.metrics}/")


def test_the_guide(release, start, nvml, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(kubernetes_program('kubectl')).parent}:{os.environ['PATH']}")
    release.name, release.node = "gpustream", HOST
    release.add_node()
    nvml.healthy()
    variables = {"KUBECONFIG": str(tmp_path / "kubeconfig"), "HOME": str(tmp_path)}
    with Walkthrough("kubernetes.md", tmp_path, variables=variables) as guide:
        guide.follow(until="4. Check a node")
        agent = start(**release.pipeline())
        guide.follow(until="5. Act on a fault")
        append(tmp_path / "kern.log", xid(48, address(1)[:-2]))
        agent.wait_for(lambda: release.problem("True"))
        guide.follow(until="7. Remove it")
        agent.stop()
        guide.follow()
    assert list(release.conditions()) == ["Ready"]
