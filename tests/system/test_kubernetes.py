"""Runs the `kubernetes` sink's annotations and the drop-in's `-m` against a real API server."""

import base64
import json

import yaml

from tests.standins.nvml import GPU_LOST, uuid
from tests.support.agent import gpustream
from tests.support.servers import unique_name
from tests.support.waiting import eventually
from tests.system.kubernetes import write_token_kubeconfig

RBAC = "/apis/rbac.authorization.k8s.io/v1"
ACCOUNTS = "/api/v1/namespaces/default/serviceaccounts"


def make_node(api, user, verbs, **annotations):
    """Create a node, and allow the user these verbs on it and nothing else. Return its name."""
    name = unique_name()
    api.ask("POST", "/api/v1/nodes", {"metadata": {"name": name, "annotations": annotations}})
    rule = {"apiGroups": [""], "resources": ["nodes"], "resourceNames": [name], "verbs": verbs}
    api.ask("POST", f"{RBAC}/clusterroles", {"metadata": {"name": name}, "rules": [rule]})
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name}
    binding = {
        "metadata": {"name": name},
        "roleRef": role,
        "subjects": [{"kind": "User", "name": user}],
    }
    api.ask("POST", f"{RBAC}/clusterrolebindings", binding)
    return name


def notes(api, node):
    found = api.ask("GET", f"/api/v1/nodes/{node}")["metadata"].get("annotations", {})
    return {key: json.loads(text) for key, text in found.items()}


def patches(api):
    lines = api.ask("GET", "/metrics").splitlines()
    totals = (
        line for line in lines if line.startswith("apiserver_request_total") and '"nodes"' in line
    )
    return sum(float(line.split()[-1]) for line in totals if '"PATCH"' in line)


def test_in_a_pod_with_leave_to_patch_and_a_token_that_rotates(
    api, start, nvml, tmp_path, monkeypatch
):
    def rotate():
        api.ask("POST", ACCOUNTS, {"metadata": {"name": "agent"}})
        token = api.ask("POST", f"{ACCOUNTS}/agent/token", {"spec": {}})["status"]["token"]
        (tmp_path / "token").write_text(token)

    others = {"gpustream/gpu-owner": "1", "x.io/gpu-7": "2"}
    node = make_node(
        api, "system:serviceaccount:default:agent", ["patch"], **others | {"gpustream/gpu-7": "3"}
    )
    rotate()
    api.authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(api.port))
    monkeypatch.setenv("NODE_NAME", node)
    nvml.gpus[0].run(0, 41, 1 << 30)
    agent = start(
        sources=[{"type": "nvml", "interval": "20ms", "fields": ["default", "processes"]}],
        transforms=[{"type": "cycle", "window": "4s", "every": "200ms"}],
        sinks=[
            {"type": "kubernetes", "service_account": ".", "interval": "100ms"},
            {"type": "stdout"},
        ],
    )
    agent.wait_for(
        lambda: all(
            "cyclic_pattern" in notes(api, node).get(f"gpustream/gpu-{n}", {}) for n in "012"
        )
    )
    found = notes(api, node)
    assert found.keys() == {*others, *(f"gpustream/gpu-{end}" for end in (0, 1, 2, "static"))}
    assert found["gpustream/gpu-0"] == {
        "v": 1,
        "id": uuid(0),
        "memory_used_bytes": 10 << 30,
        "memory_free_bytes": 74_246_520_832,
        "peak_gpu_util_percent": 93,
        "peak_memory_util_percent": 41,
        "process_count": 1,
        "processes": [{"pid": 41, "memory_bytes": 1 << 30}],
        "cyclic_pattern": False,
    }
    before = patches(api)
    nvml.gpus[0].memory_used.value += 10 << 20
    agent.wait_for_samples(300)
    assert patches(api) == before

    api.ask("DELETE", f"{ACCOUNTS}/agent")
    rotate()
    nvml.gpus[2].every_call.code = GPU_LOST
    agent.wait_for(lambda: "gpustream/gpu-2" not in notes(api, node))
    assert notes(api, node)["gpustream/gpu-static"]["count"] == 2


def test_alnairs_keys_through_a_kubeconfig_and_a_refusal_that_is_named(api, start, nvml, tmp_path):
    def write_kubeconfig(user):
        client = api.authority.issue_cert("client.test", common_name=user)
        blobs = api.authority.cert_pem, client.cert_chain_pems[0], client.private_key_pem
        ca, cert, key = (base64.b64encode(blob.bytes()).decode() for blob in blobs)
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "k", "user": "u"}}],
            "clusters": [
                {"name": "k", "cluster": {"server": api.url, "certificate-authority-data": ca}}
            ],
            "users": [
                {"name": "u", "user": {"client-certificate-data": cert, "client-key-data": key}}
            ],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))

    node = make_node(api, "ann", ["get", "patch"])
    write_kubeconfig("bob")
    sink = {"type": "kubernetes", "kubeconfig": "kubeconfig", "node": node, "style": "alnair"}
    agent = start(
        sources=[{"type": "nvml", "fields": "all", "gpus": 0}], sinks=[sink | {"interval": "200ms"}]
    )
    agent.wait_for_log('User "bob" cannot patch')
    write_kubeconfig("ann")
    static = {
        "count": 1,
        "mem_size": "80GB",
        "model": "NVIDIA H100 80GB HBM3",
        "pcie_gen_width": "5x16",
    }
    assert agent.wait_for(lambda: notes(api, node)) == {
        "ai.centaurus.io/gpu-0": {
            "mem_used": "10GB",
            "mem_free": "69GB",
            "max_gpu_util": "93",
            "max_mem_util": "41",
        },
        "ai.centaurus.io/gpu-static": static,
    }


def test_dcgm_exporter_reads_its_configmap_once_it_may(api, tmp_path, monkeypatch):
    name, row = unique_name(), "DCGM_FI_DEV_SM_CLOCK, gauge, Clock"
    configmap = {"metadata": {"name": name}, "data": {"metrics": f"# Clocks\n{row}\n"}}
    api.ask("POST", "/api/v1/namespaces/default/configmaps", configmap)
    api.ask("POST", ACCOUNTS, {"metadata": {"name": name}})
    token = api.ask("POST", f"{ACCOUNTS}/{name}/token", {"spec": {}})["status"]["token"]
    api.authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    write_token_kubeconfig(tmp_path, api, token)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    command = "dcgm-exporter", "-m", f"default:{name}", "--print-pipeline"
    assert "it needs the verb `get` on this ConfigMap" in gpustream(*command).stderr

    rule = {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get"]}
    api.ask("POST", f"{RBAC}/clusterroles", {"metadata": {"name": name}, "rules": [rule]})
    binding = {
        "metadata": {"name": name},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": "default"}],
    }
    api.ask("POST", f"{RBAC}/clusterrolebindings", binding)
    pipeline = yaml.safe_load(eventually(lambda: gpustream(*command).stdout))
    assert pipeline["sinks"][0]["dcgm"]["rows"] == [row]
