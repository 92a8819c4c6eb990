"""RDC's REST API, and gpustream's own routes beside it."""

import asyncio
import json
import socket

import pytest

import gpustream.runtime.agent as runtime_agent
from gpustream.api import rest
from gpustream.api.queries import MOST_QUERIES
from gpustream.config import loader
from tests.standins import nvml as codes
from tests.support.agent import Agent, gpustream, write_pipeline
from tests.support.scraping import JSON, Endpoint
from tests.support.waiting import eventually

CRITERIA = "/rdc/query_criteria"
NOT_FOUND = 404, {"error": "Query ID not found"}
CLOCK = {"metrics": ["RDC_FI_GPU_CLOCK"]}


def serve(start, source, api=None, **pipeline):
    end = Endpoint()
    agent = start(sources=[source], api={"listen": end.address} | (api or {}), **pipeline)
    agent.wait_for(lambda: end.health() == 200)
    return agent, end


def watches(end):
    parts = end.json("/v1/status")[1]["samples"]
    return [one["tags"]["id"] for one in parts if one["tags"]["id"].startswith("group/api/")]


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    end, folder = Endpoint(), tmp_path_factory.mktemp("rest")
    sources = [{"type": "simulated", "count": 2}]
    pipeline = {"state_dir": "state", "socket": "s.sock", "api": {"listen": end.address}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUSTREAM_RUNTIME_DIR", str(folder))
        agent = Agent(write_pipeline(folder, sources=sources, **pipeline))
    try:
        agent.wait_for(lambda: end.health() == 200)
        yield end
    finally:
        assert agent.stop() == 0
    assert "ERROR" not in agent.log


def test_rdcs_bodies_ids_and_units(amd, start):
    gpu, end = amd.add().mi300(), Endpoint()
    amd.add().radeon()
    agent = start(command=["rdc-rest", "--listen", end.address])
    agent.wait_for(lambda: end.health() == 200)
    assert end.json("/rdc/discovery") == (
        200,
        {"0": "AMD Instinct MI300X", "1": "Radeon RX 7900 XTX"},
    )
    expected = {
        "RDC_FI_GPU_CLOCK": 2_100_000_000,
        "RDC_FI_GPU_TEMP": 71_000,
        "RDC_FI_POWER_USAGE": 717_000_000,
        "RDC_FI_GPU_MEMORY_USAGE": 297_795_584,
        "RDC_FI_GPU_UTIL": 88,
        "RDC_FI_DEV_NAME": "AMD Instinct MI300X",
        "RDC_FI_XGMI_1_READ_KB": 10,
        "RDC_FI_ECC_CORRECT_TOTAL": 7,
    }
    metrics = [*expected, "RDC_FI_PROF_ACTIVE_WAVES", "RDC_EVNT_NOTIF_THERMAL_THROTTLE"]
    assert end.json(CRITERIA, "POST", {"metrics": metrics}) == (200, {"query_id": "G-2-F-2"})
    first, second = end.json("/rdc/gpu_metrics/G-2-F-2")[1]
    assert json.dumps(first) == json.dumps({"gpu_index": 0} | expected)
    assert (second["gpu_index"], "RDC_FI_ECC_CORRECT_TOTAL" in second) == (1, False)
    criteria = {"gpu_index": [0, 1], "metrics": metrics, "query_id": "G-2-F-2"}
    assert end.json(CRITERIA) == (200, [criteria])
    assert end.json(f"{CRITERIA}/G-2-F-2") == (200, criteria)
    assert end.json(f"{CRITERIA}?query_id=G-2-F-2") == (200, criteria)
    gpu.raise_event(2, b"too hot")
    agent.wait_for(lambda: "too hot" in end.json("/rdc/gpu_metrics/G-2-F-2")[1][0].values())
    assert end.json(f"{CRITERIA}/G-2-F-2", "DELETE") == (200, {"message": "Deleted successfully"})
    for path in (f"{CRITERIA}/", f"{CRITERIA}?query_id=", "/rdc/gpu_metrics/"):
        assert end.json(path + "G-2-F-2") == NOT_FOUND
    assert end.json(f"{CRITERIA}/G-2-F-2", "DELETE") == NOT_FOUND
    assert end.json(CRITERIA, "POST", CLOCK) == (200, {"query_id": "G-3-F-3"})


def test_deleting_a_query_stops_its_polling_and_no_others(nvml, start):
    agent, end = serve(start, {"type": "nvml", "fields": "up", "interval": "1h"})
    gpu, both = nvml.gpus[0], ["RDC_FI_GPU_CLOCK", "RDC_FI_MEM_CLOCK"]
    end.json(CRITERIA, "POST", {"metrics": both, "gpu_index": [0]})
    end.json(CRITERIA, "POST", CLOCK | {"gpu_index": [0]})
    end.json(f"{CRITERIA}/G-2-F-2", "DELETE")
    gpu.sm_clock.value = 1000
    row = {"gpu_index": 0, "RDC_FI_GPU_CLOCK": 10**9}
    agent.wait_for(lambda: end.json("/rdc/gpu_metrics/G-3-F-3") == (200, [row]))
    ours, theirs = gpu.memory_clock.calls, gpu.sm_clock.calls
    agent.wait_for(lambda: gpu.sm_clock.calls > theirs + 1)
    assert (gpu.memory_clock.calls, nvml.gpus[1].sm_clock.calls) == (ours, 0)
    gpu.every_call.code = codes.GPU_LOST
    agent.wait_for(lambda: end.json("/rdc/gpu_metrics/G-3-F-3") == (200, [{"gpu_index": 0}]))


@pytest.mark.parametrize(
    ("body", "headers", "status", "said"),
    [
        (b"", JSON, 400, "Invalid request payload"),
        (b"{}", JSON, 400, "Invalid request payload"),
        (b"[1]", JSON, 400, "Invalid request payload"),
        (b'{"metrics": [', JSON, 400, "not JSON"),
        (b'{"metrics": ["\xff"]}', JSON, 400, "not JSON"),
        (b'{"metrics": ["\\ud800"]}', JSON, 400, "not JSON"),
        (b"[" * 60_000, JSON, 400, "not JSON"),
        (b'{"metrics": "RDC_FI_GPU_UTIL"}', JSON, 400, "a list of names"),
        (b'{"metrics": [500]}', JSON, 400, "a list of names"),
        (b'{"metrics": ["RDC_FI_GPU_UTL"]}', JSON, 400, "did you mean RDC_FI_GPU_UTIL"),
        (b'{"metrics": ["power_watts"]}', JSON, 400, "Unknown metric"),
        *(
            (b'{"metrics": ["RDC_FI_GPU_UTIL"], "gpu_index": %b}' % gpus, JSON, 400, said)
            for gpus, said in [
                (b"[0, 2]", "GPUs: [0, 1]"),
                (b"[-1]", "GPUs: [0, 1]"),
                (b"[]", "GPUs: [0, 1]"),
                (b"[true]", "whole numbers"),
                (b"0", "whole numbers"),
                (b"[1e400]", "not JSON"),
            ]
        ),
        (json.dumps({"metrics": ["RDC_FI_GPU_UTIL"] * 129}), JSON, 400, "at most 128"),
        (json.dumps(CLOCK), {"Content-Type": "text/plain"}, 415, "application/json"),
        (json.dumps(CLOCK), JSON | {"Content-Encoding": "gzip"}, 400, "cannot be read"),
        (b" " * 70_000, JSON, 413, "at most 65536 bytes"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_gets_a_reason_and_leaves_no_watch(simulated, body, headers, status, said):
    answer = simulated.ask(CRITERIA, "POST", body, headers)
    assert answer.status == status
    assert said in json.loads(answer.body)["error"]
    assert (simulated.json(CRITERIA), watches(simulated)) == ((200, []), [])


@pytest.mark.parametrize("route", ["clear", "reload", "release", "resume", "latest", "alerts"])
def test_nothing_of_the_agents_can_be_changed(simulated, route):
    status, _ = simulated.json(f"/v1/{route}", "POST", {"seconds": 5, "alert_ids": []})
    assert status == (405 if route in ("latest", "alerts") else 404)


@pytest.mark.parametrize(
    ("method", "path", "status", "error"),
    [
        ("GET", "/", 404, "There is no such route"),
        ("GET", "/rdc/gpu_metrics", 404, "There is no such route"),
        ("GET", f"{CRITERIA}/a/b", 404, "There is no such route"),
        ("GET", f"{CRITERIA}/", 404, "Query ID not found"),
        ("GET", "/rdc/gpu_metrics/%7Ba%7D", 404, "Query ID not found"),
        ("POST", "/health", 405, "This route takes GET"),
        ("DELETE", CRITERIA, 405, "This route takes GET, POST"),
        ("PUT", f"{CRITERIA}/G-2-F-2", 405, "This route takes GET, DELETE"),
    ],
)
def test_a_request_that_matches_no_route_gets_a_reason(simulated, method, path, status, error):
    assert simulated.json(path, method) == (status, {"error": error})


def test_head_is_answered_wherever_get_is(simulated):
    assert {simulated.ask(path, "HEAD").status for path in ("/health", CRITERIA)} == {200}


def test_a_body_that_never_comes_stalls_nobody(simulated):
    with socket.create_connection(("127.0.0.1", simulated.port)) as slow:
        headers = b"Host: x\r\nContent-Length: 99\r\nExpect: 100-continue\r\n\r\n"
        slow.sendall(b"POST /rdc/query_criteria HTTP/1.1\r\n" + headers)
        assert slow.recv(100).startswith(b"HTTP/1.1 100")
        assert simulated.json("/rdc/discovery")[0] == 200


def test_there_is_a_limit_to_queries_and_to_their_idleness(start):
    _, end = serve(start, {"type": "simulated", "count": 1})
    statuses = [end.json(CRITERIA, "POST", CLOCK)[0] for _ in range(MOST_QUERIES + 1)]
    assert statuses == [200] * MOST_QUERIES + [429]
    assert len(watches(end)) == MOST_QUERIES
    agent, end = serve(start, {"type": "simulated"}, {"expire_after": "100ms"}, name="brief")
    assert end.json(CRITERIA, "POST", CLOCK)[0] == 200
    agent.wait_for(lambda: not watches(end))


def test_gpustreams_own_routes(start):
    source = {"type": "simulated", "values": {"power_watts": 350}, "faults": [{"xid": 48}]}
    agent, end = serve(start, source, transforms=[{"type": "rate"}, {"type": "health"}])
    [alert] = agent.wait_for(lambda: end.json("/v1/alerts")[1]["alerts"])
    assert alert["tags"]["code"] == "48"
    agent.wait_for(lambda: b"energy_joules_rate" in end.ask("/v1/latest").body)
    assert [one["values"]["power_watts"] for one in end.json("/v1/latest")[1]["samples"]] == [
        350
    ] * 8


def test_with_a_token_every_route_but_health_needs_it(start, tmp_path):
    (tmp_path / "token").write_text("s3cret\n")
    end = Endpoint()
    command = [
        "rdc-rest",
        "--source=simulated",
        "--listen",
        end.port,
        "--token-file",
        tmp_path / "token",
    ]
    assert "s3cret" not in gpustream(*command, "--print-pipeline").stdout
    start(command=command).wait_for(lambda: end.health() == 200)
    routes = ["/rdc/discovery", CRITERIA, "/v1/latest", "/v1/alerts", "/v1/status"]
    assert {end.ask(path).status for path in [*routes, "/x", "/health/../v1/status"]} == {401}
    assert end.json(CRITERIA, "POST", CLOCK)[0] == 401
    token = {"Authorization": "Bearer s3cret"}
    assert {end.ask(path, headers=token).status for path in routes} == {200}


class _SeemsToBeOnEveryInterface(socket.socket):
    def getsockname(self):
        return "0.0.0.0", super().getsockname()[1]


@pytest.mark.parametrize(("token", "own_status"), [(None, 403), ("s3cret", 200)])
async def test_the_network_gets_only_rdcs_routes_without_credentials(
    token, own_status, tmp_path, monkeypatch
):
    end = Endpoint()
    listener = _SeemsToBeOnEveryInterface(
        fileno=socket.create_server(("127.0.0.1", end.port)).detach()
    )
    monkeypatch.setattr(rest, "bind", lambda address: listener)
    api = {"listen": end.port} | ({"token": token} if token else {})
    pipeline = loader.load(write_pipeline(tmp_path, sources=[{"type": "simulated"}], api=api))
    runner = runtime_agent.Agent(pipeline)
    running = asyncio.create_task(runner.run(None, lambda own: rest.serving(own, pipeline.api)))

    def ask():
        eventually(lambda: end.health() == 200)
        paths = "/rdc/discovery", "/v1/latest", "/v1/alerts", "/v1/status", "/%761/status"
        paths += "/v1/%73tatus", "/v1%2Fstatus", "/v1/nothing"
        return [end.ask(path, headers={"Authorization": "Bearer s3cret"}) for path in paths]

    try:
        answers = await asyncio.to_thread(ask)
    finally:
        runner.stop()
        await running
    unrouted_status = 404 if token else 403
    assert [answer.status for answer in answers] == [200, *[own_status] * 5, *[unrouted_status] * 2]
    assert (b"give `api` a `token`" in answers[1].body) == (own_status == 403)


def test_a_query_outlives_a_reload_that_replaces_the_source(start, tmp_path):
    agent, end = serve(start, {"type": "simulated", "count": 1})
    end.json(CRITERIA, "POST", CLOCK)
    source = {"type": "simulated", "count": 1, "values": {"sm_clock_mhz": 7}}
    write_pipeline(tmp_path, sources=[source], api={"listen": end.address})
    assert gpustream("reload").returncode == 0
    row = {"gpu_index": 0, "RDC_FI_GPU_CLOCK": 7_000_000}
    agent.wait_for(lambda: end.json("/rdc/gpu_metrics/G-2-F-2") == (200, [row]))
    write_pipeline(tmp_path, sources=[source], api={"listen": end.address, "token": "t"})
    assert "`api` would change, which takes a restart" in gpustream("reload").stderr
