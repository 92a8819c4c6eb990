"""The forms that a saved log comes in, and the files that are no log at all.

The layouts follow the output of journalctl 252, dmesg 2.38 and nvidia-bug-report.sh.
"""

import gzip
import io
import json
import random
import tarfile
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustream import GpustreamError
from gpustream.cli import scan
from gpustream.faults.kernel_log.journal import DamagedLog
from gpustream.faults.kernel_log.saved import SavedLog
from gpustream.faults.kernel_log.times import Calendar
from tests.support.logs import UUID, xid

NOW_US = 1_790_000_000_000_000


def events(data, size=1 << 20):
    chunks = [data[start : start + size] for start in range(0, len(data), size)]
    return [found.event for found in SavedLog("here", Calendar(NOW_US)).events(chunks)]


def entry(number, message, transport="kernel", facility="0"):
    return {
        "__CURSOR": f"s=ab;i={number};b=cd;m=1;t={NOW_US + number:x};x=ef",
        "__REALTIME_TIMESTAMP": str(NOW_US + number),
        "_TRANSPORT": transport,
        "SYSLOG_FACILITY": facility,
        "SYSLOG_IDENTIFIER": "kernel",
        "MESSAGE": message,
        "_HOSTNAME": "j1",
    }


ENTRIES = [
    entry(1, 'usb 1-1: Product: {"odd'),
    entry(2, xid(13, text="pid=5, name=a\x01b, Graphics }")),
    entry(3, xid(48), transport="syslog"),
    entry(4, xid(48), facility="1"),
    entry(5, f"audit: name={xid(48)}"),
    entry(6, "NVRM: The NVIDIA GPU 0000:1a:00.0\nNVRM: (PCI ID)\nNVRM: fallen off the bus and"),
]


def as_json(fields, **layout):
    """journalctl gives the bytes of a message that has a control character."""
    message = fields["MESSAGE"]
    return json.dumps(
        fields | {"MESSAGE": [*message.encode()]} if "\x01" in message else fields, **layout
    )


def as_export(fields):
    return (
        b"".join(
            f"{name}={text}\n".encode()
            if text.isprintable()
            else f"{name}\n".encode() + len(text).to_bytes(8, "little") + f"{text}\n".encode()
            for name, text in fields.items()
        )
        + b"\n"
    )


def as_verbose(fields):
    lines = (f"    {name}={text}".replace("\n", "\n" + " " * 12) for name, text in fields.items())
    return f"Mon 2026-09-21 14:13:20.1 UTC [{fields['__CURSOR']}]\n" + "\n".join(lines) + "\n"


def joined(form):
    return "".join(map(form, ENTRIES)).encode()


JOURNALS = {
    "json": joined(lambda fields: as_json(fields, separators=(",", ":")) + "\n"),
    "json-seq": joined(lambda fields: f"\x1e{as_json(fields)}\n"),
    "json-sse": joined(lambda fields: f"data: {as_json(fields)}\n\n"),
    "json-pretty": joined(lambda f: as_json(f, indent="\t", separators=(",", " : ")) + "\n"),
    "an array": f"[{','.join(map(as_json, ENTRIES))}]".encode(),
    "export": b"".join(map(as_export, ENTRIES)),
    "verbose": b"-- Journal begins at Mon 2026-09-21. --\n" + joined(as_verbose),
    "json from PowerShell": joined(lambda f: as_json(f) + "\r\n").decode().encode("utf-16"),
}


@pytest.mark.parametrize("form", JOURNALS)
@given(size=st.integers(1, 3000))
def test_the_journal_in_each_form_however_it_is_cut(form, size):
    found = events(JOURNALS[form], size)
    assert [(e.tags["host"], e.tags["code"], e.time_us - NOW_US) for e in found] == [
        ("j1", "13", 2),
        ("j1", "79", 6),
    ]
    assert found[0].values["process"] == "a\x01b"


@pytest.mark.parametrize("form", ["json-pretty", "export"])
def test_a_journal_that_is_cut_off_is_an_error(form):
    with pytest.raises(DamagedLog, match="cut off"):
        events(JOURNALS[form][:-30])


def test_the_json_of_dmesg():
    messages = [{"pri": 4, "time": 7.25, "msg": xid(79)}, {"pri": 12, "time": 8, "msg": xid(48)}]
    [event] = events(json.dumps({"dmesg": messages}, indent=3).encode())
    assert (event.tags["code"], event.time_us) == ("79", 7_250_000)


VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=5), st.lists, max_leaves=4
)


@given(st.dictionaries(st.sampled_from([*ENTRIES[0], "_SOURCE_MONOTONIC_TIMESTAMP"]), VALUES))
def test_a_field_of_the_wrong_type_gives_at_most_the_entrys_own_fault(changes):
    found = events(json.dumps(entry(1, xid(79)) | changes).encode())
    assert [event.tags["code"] for event in found] in ([], ["79"])
    assert all(0 <= event.time_us < 2**63 // 1000 for event in found)


def report(*sections, date="Thu Mar 14 10:02:11 UTC 2024"):
    rule = "\n" + "_" * 44 + "\n\n"
    header = f"Start of NVIDIA bug report log file.\n\nDate: {date}\nuname: Linux b2 5.15.0 #1\n"
    return (rule + header + rule + "\n\n".join(map("\n".join, sections))).encode()


def moments(found):
    return [f"{datetime.fromtimestamp(e.time_us // 10**6, UTC):%Y-%m-%d %H:%M:%S}" for e in found]


def test_a_bug_report_counts_each_fault_once():
    storm, named = xid(13), f"NVRM: GPU at PCI:0000:1a:00: {UUID}"
    found = events(
        report(
            ["  /var/log/kern.log:", f"2023-12-30T08:00:00.5+00:00 b2 kernel: [ 5.000001] {named}"],
            [f"2023-12-30T08:00:00.5+00:00 b2 kernel: [ 5.000002] {storm}"],
            ["  journalctl -b -0:", *[f"Mar 14 09:00:00 b2 kernel: {storm}"] * 3],
            ["  journalctl -b -1:", f"Dec 30 08:00:01 b2 kernel: {storm}"],
            ["  journalctl -b -2:", f"Dec 29 08:00:00 b2 kernel: {xid(62)}"],
            ["_" * 44, "dmesg:", *[f"[ 9.00000{n}] {storm}" for n in (2, 3)], f"[ 9.5] {xid(62)}"],
        )
    )
    assert [event.tags["code"] for event in found] == ["62", *["13"] * 4, "62"]
    assert moments(found)[:3] == [
        "2023-12-29 08:00:00",
        "2023-12-30 08:00:00",
        "2024-03-14 09:00:00",
    ]
    assert {event.series for event in found} == {("b2", "gpu", UUID)}


@pytest.mark.parametrize(
    ("date", "expected"),
    [
        ("Thu 14 Mar 2024 10:02:11 AM UTC", "2023-10-01 12:00:00"),
        ("mar 13 set 2011, 23.11.55, UTC", "2010-10-01 12:00:00"),
        ("2021年 11月 14日 星期日 10:02:11 +08", "2021-10-01 04:00:00"),
        ("Fr 1. Okt 13:02:11 -0330 2021", "2021-10-01 15:30:00"),
    ],
)
def test_a_bug_report_has_its_own_year_and_zone_in_any_locale(date, expected):
    found = events(report([f"Oct 01 12:00:00 b2 kernel: {xid(62)}"], date=date))
    assert moments(found) == [expected]


LOG = f"[    1.000000] {xid(79)}\n".encode()
RECORD = b'{"v":1,"kind":"event","time_us":1,"tags":{"host":"n"},"values":{"detail":"NVRM: x"}}\n'


def as_tar(data):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo("kern.log.gz")
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def show(tmp_path, data):
    (path := tmp_path / "file").write_bytes(data)
    scan.show(path, scan.LogContext("here", UTC, None, None), user_lines=False, as_json=False)


NO_LOGS = {
    "binary data": random.Random(1).randbytes(50_000),
    "binary": random.Random(2).randbytes(5000).replace(b"\n", b"\r"),
    "UTF-16 with no byte order mark": LOG.decode().encode("utf-16-le"),
    "with no byte order mark": LOG.decode().encode("utf-16-be"),
    "in UTF-32": LOG.decode().encode("utf-32"),
    "compressed twice": gzip.compress(gzip.compress(LOG)),
    "a tar archive": as_tar(gzip.compress(LOG)),
    "a binary journal": gzip.compress(b"LPKSHHRH" + LOG),
    "gpustream's own records": RECORD,
    "JSON, but not that of journalctl": b'{"log": "[ 1.000000] NVRM: Xid (PCI:0000:1a:00): 79"}',
    "it begins with: timestamp, power": b"timestamp, power.draw\n2026/04/25 16:06:06.780, 9 W\n",
    "it begins with: dmesg: read kernel": b"dmesg: read kernel buffer failed: Not permitted\n",
}


@pytest.mark.parametrize("said", NO_LOGS)
def test_what_is_not_a_kernel_log_is_refused_by_name(said, tmp_path, capsys):
    with pytest.raises(GpustreamError, match=f"file is not a kernel log: it is .*{said}"):
        show(tmp_path, NO_LOGS[said])
    assert capsys.readouterr().out == ""


def test_a_damaged_entry_that_may_hold_a_fault_is_an_error(tmp_path):
    with pytest.raises(GpustreamError, match=r"in 1 line, .* damaged or unknown JSON"):
        show(tmp_path, as_json(entry(1, xid(79))).encode()[:-20])


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\n \n",
        gzip.compress(b"", mtime=0),
        b"-- No entries --\n",
        b"\0" * 5000 + b"[    0.000000] Booting\n",
        b"$ sudo dmesg -T\n[Sun Feb  2 16:24:18 2025] eth0: renamed\n",
        b"eth0: link up\nEXT4-fs (sda1): mounted filesystem\n",
        b"6,1,0,-;Booting\n",
        as_json(ENTRIES[0]).encode(),
        report(["dmesg:"]),
    ],
)
def test_a_log_with_no_fault_is_in_order(data, tmp_path, capsys):
    show(tmp_path, data)
    assert capsys.readouterr().out.startswith("No GPU or NvSwitch fault")


def test_the_journal_of_a_user_who_may_not_see_the_kernel_is_an_error(tmp_path):
    hint = b"Hint: You are currently not seeing messages from other users and the system.\n"
    with pytest.raises(GpustreamError, match="run it as root"):
        show(tmp_path, hint + b"-- No entries --\n")


def test_a_syslog_with_no_line_from_the_kernel_is_an_error(tmp_path):
    cron = b"Mar 28 15:02:27 n7 CRON[5]: pam_unix(cron:session): session opened\n"
    with pytest.raises(GpustreamError, match="has no line from the kernel"):
        show(tmp_path, cron)
    show(tmp_path, cron * 5000 + b"Mar 28 15:02:28 n7 kernel: eth0: link up\n")


def test_messages_that_journalctl_hid_are_an_error(tmp_path):
    lines = "Mar 28 15:02:27 n7 kernel: [60B blob data]\nMar 28 15:02:27 n7 a[1]: [9B blob data]\n"
    with pytest.raises(GpustreamError, match=r"in 1 line, .* journalctl hid as blob data"):
        show(tmp_path, lines.encode())


def test_the_table_neither_blames_a_broken_gpus_program_nor_asks_for_what_is_over(tmp_path, capsys):
    lines = "nvidia 0000:1a:00.0: AER: can't recover", xid(31), "NVRM: API mismatch: Please"
    show(tmp_path, "\n".join((*lines, "NVRM: loading NVIDIA UNIX")).encode())
    output = capsys.readouterr().out
    assert "here gpu 0000:1a:00.0: 2 events; action: reboot_node" in output
    assert "application's fault" not in output
    assert "here, no device named: 2 events; action: none" in output
