"""Checks who may send records to the server, and who may see and change it."""

import subprocess
import sys

import pytest
import trustme

from tests.support.agent import gpustream, write_pipeline
from tests.support.cluster_server import fault

TOKENS = {"agent_token": "for-agents", "user_token": "for-people"}
SILENCE = '{"seconds": 60, "reason": "r"}'


@pytest.mark.parametrize("given", [[], ["GPUSTREAM_TOKEN"], ["GPUSTREAM_AGENT_TOKEN"]])
def test_off_loopback_it_needs_both_tokens(given, monkeypatch):
    for name in given:
        monkeypatch.setenv(name, "secret")
    done = gpustream("server", "--listen", ":9410", "--print-pipeline")
    assert (done.returncode, "needs two tokens" in done.stderr) == (2, True)


def test_each_token_can_do_only_its_own_part(serve, monkeypatch):
    server = serve(**TOKENS)

    def statuses(token):
        asked = (
            ("/v1/records", ""),
            ("/v1/nodes", None),
            ("/v1/silences", SILENCE),
            ("/usage.csv", None),
        )
        return [server.request(path, body, token).status for path, body in asked]

    assert statuses(None) == [401, 401, 401, 303]
    assert statuses("for-agents") == [200, 403, 403, 403]
    assert statuses("for-people") == [401, 200, 200, 200]
    assert "$GPUSTREAM_TOKEN" in server.command("nodes").stderr
    monkeypatch.setenv("GPUSTREAM_TOKEN", "for-people")
    assert server.command("nodes").returncode == 0
    assert [server.request("/v1/nodes", token=f"guess{n}").status for n in range(12)][-1] == 429


def test_a_session_outlives_a_restart_but_not_a_new_token_or_an_edit(serve):
    server = serve(**TOKENS)
    response = server.request("/sign-in", "name=Ada&token=for-people&next=//elsewhere.example")
    assert (response.status, response.getheader("Location")) == (303, "/")
    cookie = response.getheader("Set-Cookie")
    assert "HttpOnly" in cookie and "for-people" not in cookie

    def status(cookie):
        return server.request("/", headers={"Cookie": cookie.partition(";")[0]}).status

    assert (status(cookie), status(cookie.replace("Ada", "Eve"))) == (200, 303)
    for token, wanted in (("for-people", 200), ("a-new-one", 303)):
        assert server.agent.stop() == 0
        server.options["user_token"] = token
        server.write_pipeline(())
        server.start()
        assert status(cookie) == wanted


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://elsewhere.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
    ],
)
def test_another_sites_page_can_change_nothing(serve, headers):
    server = serve()
    forms = {"/v1/silences": SILENCE, "/silences": "host=*&for=1h&reason=r", "/v1/records": ""}
    assert [server.request(path, body, headers=headers).status for path, body in forms.items()] == [
        403
    ] * 3
    assert server.ask("/v1/silences")["silences"] == []


def test_agents_and_commands_reach_it_over_tls(serve, start, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        cert := tmp_path / "c.pem"
    )
    server = serve(tls={"cert": cert}, **TOKENS)
    server.url = server.url.replace("http:", "https:")
    sink = {"type": "server", "url": server.url, "token": "for-agents", "tls": {"ca": ca}}
    agent = start(
        host="n1", sources=[{"type": "simulated"}], transforms=[{"type": "health"}], sinks=[sink]
    )
    monkeypatch.setenv("GPUSTREAM_TOKEN", "for-people")
    assert "$GPUSTREAM_CA" in server.command("nodes").stderr
    monkeypatch.setenv("GPUSTREAM_CA", str(ca))
    agent.wait_for(lambda: server.command("nodes", "--hostlist").stdout == "n1\n")


def test_a_bad_address_of_a_page_gets_a_reason_and_never_a_failure(serve):
    server = serve()
    server.send(fault("n1"))
    paths = [
        "/?colour=x",
        "/?host=n[",
        "/history?since=x",
        "/history?before=-1",
        "/history?host=n[",
    ]
    paths += ["/node", "/node?host=%ff", "/gpu", "/gpu?host=n1&id=x", "/job", "/job?id=1&run=x"]
    paths += ["/usage?by=x", "/usage?order=owner", "/offenders?until=x", "/nothing", "/static/x"]
    paths += ["/v1/usage?since_us=" + "9" * 30, "/v1/alerts?host=n[", "/v1/offenders?limit=5000"]
    assert [path for path in paths if not 400 <= server.request(path).status < 500] == []


def test_an_agent_loads_none_of_the_servers_libraries(serve, tmp_path):
    sink = {"type": "server", "url": serve().url}
    path = write_pipeline(tmp_path, sources=[{"type": "simulated"}], sinks=[sink])
    command = [sys.executable, "-X", "importtime", "-m", "gpustream", "run", path, "--for", "1s"]
    imports = subprocess.run(command, capture_output=True, text=True).stderr
    assert "gpustream.runtime.agent" in imports
    assert "jinja2" not in imports and "gpustream.server" not in imports
