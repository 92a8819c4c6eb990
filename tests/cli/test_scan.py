"""Tests `gpustream scan`."""

import bz2
import gzip
import lzma

import pytest

from tests.support.agent import gpustream, json_lines
from tests.support.captures import capture
from tests.support.logs import UUID, xid
from tests.support.prerequisites import ROOT

LOG = f"""\
[  100.000001] NVRM: GPU at PCI:0000:1a:00: {UUID}
[  100.000002] {xid(13)}
[  100.000003] an unrelated line
[  160.000000] {xid(13)}
[  170.000000] {xid(79)}
[  170.000001] NVRM: GPU 0000:1a:00.0: GPU has fallen off the bus.
[  180.000000] nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 12028, Non-fatal, Link 3 \x1b[2J
"""


def test_the_table():
    done = gpustream("scan", "-", "--host", "n7", input=LOG)
    assert (done.returncode, done.stderr) == (0, "")
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert lines[0] == f"n7 gpu {UUID} (pci 0000:1a:00.0): 3 events; action: reboot_node"
    assert lines[2].startswith("xid 79 critical 1 boot+170s boot+170s reboot_node")
    assert lines[3].startswith("xid 13 warning 2 boot+100s boot+160s restart_app")
    assert lines[5].startswith("n7 nvswitch 0000:05:00.0: 1 event")


@pytest.mark.parametrize(
    "save",
    [
        bytes,
        gzip.compress,
        bz2.compress,
        lzma.compress,
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: data.replace(b" ", "\N{NO-BREAK SPACE}".encode()).replace(b"\n", b"\0\n"),
        lambda data: data.decode().encode("utf-16"),
    ],
)
def test_json_from_a_file_however_it_was_saved(save, tmp_path):
    (path := tmp_path / "log").write_bytes(save(LOG.encode()))
    flags = "--json", "--boot-time", "2025-01-01 01:00", "--timezone", "+01:00"
    events = json_lines(gpustream("scan", path, *flags).stdout)
    assert [event["tags"]["code"] for event in events] == ["13", "13", "79", "12028"]
    assert events[0]["time_us"] == 1_735_689_700_000_002


def test_an_archive_that_is_cut_short_gives_what_it_has_and_fails(tmp_path):
    (path := tmp_path / "log.gz").write_bytes(gzip.compress(LOG.encode())[:-8])
    done = gpustream("scan", path, "--json")
    assert (done.returncode, len(json_lines(done.stdout))) == (1, 4)
    assert "cannot be read to its end" in done.stderr


def test_what_it_leaves_out_is_counted():
    lines = f"Mar 28 15:02:26 n7 kernel: eth0: link up\nMar 28 15:02:27 n7 sshd[4]: {xid(79)}\n"
    done = gpustream("scan", "-", input=lines)
    assert done.stdout == "No GPU or NvSwitch fault in the standard input.\n"
    assert "left out 1 line that a program wrote" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["absent"], 1, "absent: No such file"),
        (["-", "--timezone", "Mars/Olympus"], 2, "expected a time zone"),
        (["-", "--boot-time", "yesterday"], 2, "expected a time such as"),
    ],
)
def test_mistakes(arguments, status, said):
    done = gpustream("scan", *arguments, input="")
    assert (done.returncode, said in done.stderr) == (status, True)


@pytest.mark.captures
def test_a_real_log_is_five_events_and_one_page(start):
    log = capture("dmesg_xid119.log")
    agent = start(
        sources=[{"type": "kernel_log", "path": log, "from": "start"}],
        transforms=[{"type": "health"}],
        sinks=[{"type": "stdout"}],
    )
    agent.wait_for(lambda: len(agent.records("event")) == 5)
    agent.stop()
    assert agent.records("event") == json_lines(gpustream("scan", log, "--json").stdout)
    [alert] = agent.records("alert")
    assert (alert["tags"]["severity"], alert["tags"]["id"][:12]) == ("critical", "GPU-509665ad")


def test_the_source_and_a_replay_of_scan_give_the_same_pages(start, tmp_path):
    names = "nvidia-init-failure", "pcie-fatal", "driver-mismatch", "amd-two-pages", "amd-smu-hang"
    logs = (ROOT / f"tests/faults/kernel_logs/{name}.log" for name in names)
    (log := tmp_path / "kern.log").write_text("".join(path.read_text() for path in logs))
    (recording := tmp_path / "events.jsonl").write_text(gpustream("scan", log, "--json").stdout)
    for source in (
        {"type": "kernel_log", "path": log, "from": "start"},
        {"type": "replay", "path": recording},
    ):
        agent = start(sources=[source], transforms=[{"type": "health"}], sinks=[{"type": "stdout"}])
        agent.wait_for(lambda agent=agent: len(agent.records("event")) == 12)
        agent.stop()
        firing = [alert for alert in agent.records("alert") if alert["values"]["state"] == "firing"]
        assert sorted((alert["tags"]["rule"], alert["tags"]["id"]) for alert in firing) == [
            ("driver_mismatch", "node-c3"),
            ("init_failed", "0000:4d:00.0"),
            ("pcie_error", "0000:43:00.0"),
            ("ring_timeout", "0000:2f:00.0"),
            ("smu_hang", "0000:63:00.0"),
        ]
