"""The `prometheus` sink, scraped by the real Prometheus and judged by promtool."""

import contextlib
import gzip
import socket
import ssl
import subprocess
from pathlib import Path

import psutil
import pytest
import trustme

from gpustream.net.server import MOST_CONNECTIONS
from gpustream.sinks import current
from tests.standins import nvml as codes
from tests.support import prerequisites
from tests.support.agent import gpustream, write_pipeline
from tests.support.records import sample
from tests.support.scraping import Endpoint, series_of
from tests.support.servers import Prometheus
from tests.support.waiting import eventually

SIMULATED = [{"type": "simulated", "count": 2, "interval": "100ms"}]


def sink(endpoint, **options):
    return {"type": "prometheus", "name": f"p{endpoint.port}", "listen": endpoint.address} | options


def test_prometheus_gets_the_right_values_in_each_dialect(nvml, start, tmp_path):
    ends = {dialect: Endpoint() for dialect in ("gpustream", "dcgm", "rdc")}
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "p")
    sinks = [sink(end, dialect=dialect) for dialect, end in ends.items()]
    sinks[0] |= {"token": "s3cret", "tls": {"cert": "p"}}
    jobs = {name: {"static_configs": [{"targets": [end.address]}]} for name, end in ends.items()}
    jobs["gpustream"] |= {"scheme": "https", "authorization": {"credentials": "s3cret"}}
    jobs["gpustream"] |= {"tls_config": {"ca_file": "ca.pem"}}
    # The stand-in's memory is faulty, and whichever alert on that came first would hide the Xid's.
    memory_rules_off = {"row_remap_pending": False, "ecc_uncorrectable": False}
    start(
        host='n"1\\',
        sources=[{"type": "nvml", "fields": "all", "interval": "200ms"}],
        transforms=[{"type": "health", "rules": memory_rules_off}],
        sinks=sinks,
    )
    nvml.gpus[1].raise_event(codes.XID, 48)
    expected = {
        'gpustream_power_watts{index="0"}': 612.437,
        "sum(gpustream_energy_joules_total)": 3 * 9_876_543_210.123,
        'count(gpustream_up * on (id) gpustream_device_info{driver_version="570.1"})': 3,
        'gpustream_events_total{event="xid",code="48",index="1"}': 1,
        'sum(gpustream_alert{code="48",severity="critical",action="reset_gpu"})': 3,
        'DCGM_FI_DEV_FB_USED{gpu="0"}': 10240,
        'DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{gpu="0"}': 9_876_543_210_123,
        'DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{gpu="0"}': 0.055,
        'DCGM_FI_DEV_XID_ERRORS{err_code="48"}': 48,
        'gpu_memory_usage{gpu_index="2"}': 10737.41824,
        'power_usage{gpu_index="0"}': 612.437,
        'occupancy_percent{gpu_index="0"}': 3.5,
        "sum(up)": 3,
    }
    with Prometheus(tmp_path, jobs) as server:
        for query, value in expected.items():
            eventually(lambda: [v for _, v in server.query(query)] == [value])  # noqa: B023
        # A scrape that times out hides every series until the next one.
        [(labels, _)] = eventually(lambda: server.query('DCGM_FI_DEV_GPU_TEMP{gpu="0"}'))
        assert labels["Hostname"] == 'n"1\\'
        nvml.gpus[2].every_call.code = codes.GPU_LOST
        for name in ("gpustream_power_watts", "DCGM_FI_DEV_POWER_USAGE", "power_usage"):
            eventually(lambda: len(server.query(name)) == 2)  # noqa: B023
        assert eventually(lambda: server.query('gpustream_up{index="2"}'))[0][1] == 0


def test_promtool_finds_nothing_wrong(nvml, amd, start):
    nvml.gpus[0].with_mig().add_instance(0, 2, "3g.40gb", 40).run(0, 77, 1 << 30)
    gpu = amd.partitioned_mi300("DPX", 2)[0]
    gpu.table(accumulation_counter=1000, ppt_residency_acc=50, socket_thm_residency_acc=7)
    end, fields = Endpoint(), ["all", "links", "processes"]
    agent = start(
        sources=[{"type": "auto", "fields": fields, "interval": "200ms"}, {"type": "internal"}],
        transforms=[{"type": "rate"}, {"type": "derivative"}, {"type": "health"}],
        sinks=[sink(end, process_metrics=True), {"type": "stdout", "records": "alert"}],
    )
    nvml.gpus[1].raise_event(codes.XID, 48)
    wanted = ("gpustream_events_total", "gpustream_alert{", "sm_active_percent_derivative")
    agent.wait_for(lambda: all(name in end.text() for name in wanted))
    text = end.text()
    command = [prerequisites.program("promtool"), "check", "metrics"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    entities = {labels["entity"] for labels, _ in series_of(text)["gpustream_up"]}
    assert entities == {"gpu", "mig", "partition", "link", "process"}


def test_a_value_goes_when_it_has_missed_two_polls_whatever_came_out_of_turn(monkeypatch):
    now = 1000.0
    monkeypatch.setattr(current.time, "monotonic", lambda: now)
    state, seen = current.CurrentState(None, {"fast": 1, "slow": 100}), {}
    for second in range(700):
        now = 1000.0 + second
        if second <= 202:
            slow = {"slow": 1, "derived": 1} if second in (0, 2, 102, 202) else {}
            state.update([sample(second, fast=1, **slow)])
        seen |= {name: second for one in state.samples() for name in one.values}
        assert second > 202 or state.samples()[0].values.keys() == {"fast", "slow", "derived"}
    assert seen == {"fast": 209, "slow": 407, "derived": 407}


def test_health_is_that_of_sampling_whatever_the_sink_is_given(start):
    end = Endpoint()
    agent = start(
        sources=[{"type": "simulated"}],
        transforms=[{"type": "aggregate", "every": "1d"}],
        sinks=[sink(end, records=["alert"])],
    )
    agent.wait_for(lambda: end.health() == 200)


def test_a_reload_keeps_the_port_open_and_is_refused_for_a_busy_one(start, tmp_path):
    end, pipeline = Endpoint(), {"sources": [{"type": "simulated"}]}
    agent = start(**pipeline, sinks=[sink(end)])
    agent.wait_for(lambda: end.health() == 200)

    def listeners():
        found = psutil.Process(agent.process.pid).net_connections()
        return {
            Path(f"/proc/{agent.process.pid}/fd/{one.fd}").stat().st_ino
            for one in found
            if one.status == "LISTEN"
        }

    before = listeners()
    with socket.create_server(("127.0.0.1", 0)) as busy:
        other = {"type": "prometheus", "name": "other", "listen": busy.getsockname()[1]}
        write_pipeline(tmp_path, **pipeline, sinks=[sink(end), other])
        refused = gpustream("reload")
    assert (refused.returncode, "other: cannot listen" in refused.stderr) == (2, True)
    write_pipeline(tmp_path, **pipeline, sinks=[sink(end, name="renamed")])
    assert gpustream("reload").returncode == 0
    agent.wait_for(lambda: end.health() == 200)
    assert listeners() == before


def test_health_fails_while_every_gpu_is_down_but_not_while_they_are_released(nvml, start):
    end = Endpoint()
    agent = start(sources=[{"type": "nvml", "interval": "50ms"}], sinks=[sink(end)])
    agent.wait_for(lambda: end.health() == 200)
    for gpu in nvml.gpus:
        assert end.health() == 200
        gpu.every_call.code = codes.GPU_LOST
    agent.wait_for(lambda: end.health() == 503)
    assert end.ask("/health").body == b"every GPU is down\n"
    assert gpustream("release").returncode == 0
    assert (end.health(), end.series("gpustream_up")) == (200, [])


def test_gzip_a_token_and_client_certificates(start, tmp_path):
    authority, end = trustme.CA(), Endpoint()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "p")
    options = {"token": "s3cret", "tls": {"cert": "p", "client_ca": "ca"}}
    agent = start(sources=SIMULATED, sinks=[sink(end, **options)])
    stranger, known = ssl.create_default_context(), ssl.create_default_context()
    for context in (stranger, known):
        authority.configure_trust(context)
    authority.issue_cert("prometheus").configure_cert(known)
    agent.wait_for(lambda: end.health(tls=known) == 200)
    with pytest.raises((ssl.SSLError, ConnectionError)):
        end.ask("/health", tls=stranger)
    for wrong in ({}, {"Authorization": "Bearer s3cre"}, {"Authorization": "Basic s3cret"}):
        assert {end.ask(p, headers=wrong, tls=known).status for p in ("/", "/metrics", "/x")} == {
            401
        }
    token = {"Authorization": "bearer s3cret"}
    packed = end.ask("/metrics", headers=token | {"Accept-Encoding": "br, gzip;q=0.5"}, tls=known)
    assert len(series_of(gzip.decompress(packed.body).decode())["gpustream_up"]) == 2
    plain = end.ask("/metrics", headers=token | {"Accept-Encoding": "gzip;q=0"}, tls=known)
    assert plain.body.startswith(b"# HELP")
    assert agent.stop() == 0
    assert "s3cret" not in agent.log


def test_clients_that_stall_or_talk_nonsense_hold_up_nobody(start):
    end = Endpoint()
    agent = start(sources=SIMULATED, sinks=[sink(end), {"type": "stdout"}])
    agent.wait_for(lambda: end.health() == 200)
    openings = [b"", b"GET /met", b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n" * 20, b"\x16\x03\0\n"]
    with contextlib.ExitStack() as stack:
        clients = []
        for number in range(MOST_CONNECTIONS * 3 // 2):
            clients.append(stack.enter_context(socket.create_connection(("127.0.0.1", end.port))))
            clients[-1].sendall(openings[number % 4])
        assert end.values("gpustream_up") == [1, 1]
        assert clients[0].recv(1) == b"", "the oldest has made room"
        agent.wait_for_samples(4)
        assert agent.stop() == 0
    assert "ERROR" not in agent.log


def test_a_port_in_use_ends_the_run_at_once(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        for pipeline in (
            {"sinks": [{"type": "prometheus", "listen": address}]},
            {"api": {"listen": address}},
        ):
            done = gpustream("run", write_pipeline(tmp_path, sources=SIMULATED, **pipeline))
            assert done.returncode == 1
            assert f"cannot listen on {address}: Address already in use" in done.stderr


def test_a_reload_keeps_the_values_and_the_counts(nvml, start, tmp_path):
    end = Endpoint()
    pipeline = {"sources": [{"type": "nvml", "interval": "1h"}], "sinks": [sink(end)]}
    agent = start(**pipeline)
    nvml.gpus[0].raise_event(codes.XID, 13)
    agent.wait_for(lambda: end.values("gpustream_events_total") == [1])
    write_pipeline(tmp_path, **pipeline | {"sinks": [sink(end, process_metrics=True)]})
    assert gpustream("reload").returncode == 0
    agent.wait_for(lambda: end.values("process_open_fds"))
    assert (end.values("gpustream_events_total"), end.values("gpustream_up")) == ([1], [1, 1, 1])
