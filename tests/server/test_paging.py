"""Checks what the server's sinks are sent."""

import json
import time

from gpustream.node import now_us
from tests.support.agent import gpustream
from tests.support.cluster_server import beat, ending, fault


def pager(receiver, **options):
    return {"type": "webhook", "url": receiver.url} | options


def received(receiver):
    """Return each alert that the pager has got, as its state, its code and its hosts."""
    alerts = (
        each for body in receiver.bodies for each in (body if isinstance(body, list) else [body])
    )
    return [
        (each["values"]["state"], each["tags"].get("code"), each["tags"]["host"]) for each in alerts
    ]


def test_one_cause_on_480_gpus_is_one_message_and_one_resolution(serve, receiver):
    # The wait must outlast a stall between two posts, which would otherwise divide the page.
    server = serve(pager(receiver, format="slack"), group_wait="3s")
    alerts = [fault(f"n{host:02}", gpu) for host in range(1, 61) for gpu in range(8)]
    for start in range(0, 480, 80):
        server.send(*alerts[start : start + 80])
    text = json.dumps(server.wait_for(lambda: receiver.bodies)[0])
    assert "480 GPUs of 60 hosts" in text and "n[01-60] GPU 0-7" in text
    page_id = text.partition("Alert id: ")[2][:16]
    assert len(server.rows("ack", page_id, "--note", "the PDU")) == 480
    server.send(*map(ending, alerts[1:]))
    server.kill()
    server.start()
    server.send(ending(alerts[0]))
    server.wait_for(lambda: "RESOLVED" in json.dumps(receiver.bodies[-1]).upper())
    # A kill between a post and its acknowledgement may repeat that very message.
    assert len({json.dumps(body) for body in receiver.bodies}) == 2


def test_different_causes_are_separate_messages_at_slacks_rate(serve, receiver):
    server = serve(pager(receiver, format="slack"), group_wait="100ms")
    started = time.monotonic()
    server.send(*(fault("n1", code=str(code)) for code in range(4)))
    server.wait_for(lambda: len(receiver.bodies) == 4)
    assert time.monotonic() - started >= 3


def test_a_page_that_was_still_gathering_outlives_a_kill(serve, receiver):
    server, brief = serve(pager(receiver), group_wait="60s"), fault("n2", code="48")
    server.send(fault("n1"), brief, ending(brief))
    server.kill()
    # Only the second run has a short wait, so the first cannot page however late the kill comes.
    server.options["group_wait"] = "200ms"
    server.write_pipeline([pager(receiver)])
    server.start()
    server.wait_for(lambda: len(received(receiver)) == 3)
    wanted = [("firing", "48", "n2"), ("firing", "79", "n1"), ("resolved", "48", "n2")]
    assert sorted(received(receiver)) == wanted


def test_a_silence_withholds_pages_until_it_ends(serve, receiver):
    server, paged, brief = (
        serve(pager(receiver), group_wait=0),
        fault("n1", code="1"),
        fault("n1", 1),
    )
    server.send(paged)
    server.wait_for(lambda: receiver.bodies)
    [silence] = server.rows("silence", "--host", "n[1-2]", "--for", "1h", "--reason", "risers")
    server.kill()
    server.start()
    server.send(brief, ending(brief), fault("n2"), ending(paged), fault("n3"))
    server.wait_for(lambda: ("firing", "79", "n3") in received(receiver))
    assert set(received(receiver)) == {
        ("firing", "1", "n1"),
        ("resolved", "1", "n1"),
        ("firing", "79", "n3"),
    }
    assert "[silenced until" in server.command("alerts", "--host", "n2").stdout
    assert server.command("alerts", "--check", "--host", "n2").returncode == 3
    assert server.command("silence", "--end", silence["id"]).returncode == 0
    server.wait_for(lambda: received(receiver)[-1] == ("firing", "79", "n2"))


def test_a_silence_names_the_hosts_that_page_directly(serve, monkeypatch):
    server = serve()
    server.send(beat("n1", pages=1), beat("n2"), beat("n3", pages=1))
    done = server.command("silence", "--host", "n1,n2,n9", "--for", "1h", "--reason", "power")
    assert "on them too: n1\n" in done.stderr and "never heard of n9" in done.stderr
    monkeypatch.setenv("GPUSTREAM_SERVER", server.url)
    assert "the whole cluster" in gpustream("silence", "--for", "1h", "--reason", "oops").stderr


def test_a_nodes_silence_outlives_a_kill_and_holds_on_the_server_too(
    serve, start, receiver, tmp_path
):
    server, log = (
        serve(pager(receiver, url=f"{receiver.url}/server"), group_wait=0),
        tmp_path / "log",
    )
    log.touch()
    pipeline = {
        "host": "n1",
        "heartbeat_interval": "1s",
        "sources": [{"type": "simulated"}, {"type": "kernel_log", "path": log}],
        "transforms": [{"type": "health"}],
        "sinks": [
            {"type": "server", "url": server.url},
            pager(receiver, url=f"{receiver.url}/node"),
        ],
    }
    agent = start(**pipeline)
    agent.wait_for(lambda: server.statuses() == {"n1": "ok"})
    assert gpustream("silence", "--rule", "xyd", "--for", "1h", "--reason", "r").returncode == 1
    assert gpustream("silence", "--for", "1h", "--reason", "reseating").returncode == 0
    # A slow restart raises `host_silent`, which would page if the server lacked the silence.
    agent.wait_for(lambda: server.ask("/v1/silences")["silences"])
    agent.process.kill()
    agent.process.wait()
    agent = start(**pipeline)
    agent.wait_for(lambda: "reseating" in gpustream("silence", "--list").stdout)
    agent.wait_for(lambda: gpustream("alerts", "--check").returncode == 0)
    agent.wait_for(lambda: server.statuses() == {"n1": "ok"})
    log.write_text("NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.\n")
    [alert] = agent.wait_for(server.firing)
    assert alert["values"]["silenced"] == 1 and gpustream("alerts", "--check").returncode == 3
    time.sleep(1.5)
    assert receiver.bodies == []
    [silence] = server.rows("silence", "--list")
    assert "there" in server.command("silence", "--end", silence["id"]).stderr
    assert gpustream("silence", "--end", silence["id"]).returncode == 0
    agent.wait_for(lambda: sorted(each.path for each in receiver.requests) == ["/node", "/server"])


def test_a_pager_that_a_reload_adds_is_sent_what_is_firing(serve, receiver):
    server, over = serve(group_wait=0), fault("n2")
    server.send(fault("n1"), over, ending(over), fault("n3", tags={"severity": "info"}))
    server.write_pipeline([pager(receiver, min_severity="warning")])
    assert gpustream("reload").returncode == 0
    assert server.wait_for(lambda: received(receiver)) == [("firing", "79", "n1")]


def test_an_alert_that_ended_before_the_server_existed_pages_nobody(serve, receiver):
    server, old = serve(pager(receiver), group_wait="500ms"), fault("n1", time_us=now_us() - 10**10)
    server.send(old, ending(old, time_us=old.time_us + 10**6), fault("n2", code="48"))
    assert server.wait_for(lambda: received(receiver)) == [("firing", "48", "n2")]
    assert len(server.history()) == 3
