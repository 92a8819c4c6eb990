import csv
from datetime import UTC, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustream.faults import catalog
from gpustream.faults.kernel_log.lines import LONGEST_LINE, LineFinder
from gpustream.faults.kernel_log.parser import Parser
from gpustream.faults.kernel_log.saved import SavedLog
from gpustream.faults.kernel_log.times import Calendar
from gpustream.formats import jsonl
from tests.support.logs import UUID, xid


def us(*date, tzinfo=UTC):
    return round(datetime(*date, tzinfo=tzinfo).timestamp() * 1e6)


CALENDAR = Calendar(us(2025, 6, 1), UTC, boot_us=us(2025, 1, 1))


def events(*lines, calendar=CALENDAR):
    data = b"\n".join(line if isinstance(line, bytes) else line.encode() for line in lines)
    return [found.event for found in SavedLog("here", calendar).events([data])]


def brief(event):
    return tuple(event.tags.get(tag) for tag in ("event", "code", "severity", "id"))


PREFIXES = [
    ("", "here", 0),
    ("4,1093,7000250,-;", "here", us(2025, 1, 1, 0, 0, 7, 250)),
    ("3,1093,7000250,c,caller=T12;", "here", us(2025, 1, 1, 0, 0, 7, 250)),
    ("[    7.000250] ", "here", us(2025, 1, 1, 0, 0, 7, 250)),
    ("<4>[    7.000250][ T1234] ", "here", us(2025, 1, 1, 0, 0, 7, 250)),
    ("[    7.000250 <    0.000012>] ", "here", us(2025, 1, 1, 0, 0, 7, 250)),
    ("[    7.000250 <    1.000000 >] n7 kernel: ", "n7", us(2025, 1, 1, 0, 0, 7, 250)),
    ("\x1b[32m[    7.000250] \x1b[0m\x1b[33m", "here", us(2025, 1, 1, 0, 0, 7, 250)),
    ("[Sun Feb  2 16:24:18 2025] ", "here", us(2025, 2, 2, 16, 24, 18)),
    ("[  +0.000012] ", "here", 0),
    ("[So Mär  2 16:24:18 2025] ", "here", us(2025, 3, 2, 16, 24, 18)),
    ("[日  3月  2 16:24:18 2025] ", "here", us(2025, 3, 2, 16, 24, 18)),
    ("[dim. févr.  2 16:24:18 2025] ", "here", us(2025, 2, 2, 16, 24, 18)),
    ("[Пн мая 12 16:24:18 2025] ", "here", us(2025, 5, 12, 16, 24, 18)),
    ("[Mar02 16:24] ", "here", 0),
    (
        "kern  :warn  : 2025-01-21T04:41:44,283302+01:00 ",
        "here",
        us(2025, 1, 21, 3, 41, 44, 283302),
    ),
    ("Mar 28 15:02:27 n7 kernel: ", "n7", us(2025, 3, 28, 15, 2, 27)),
    ("Dec  8 15:02:27 n7.lab kernel: [ 1843.308145] ", "n7.lab", us(2024, 12, 8, 15, 2, 27)),
    ("Feb 29 15:02:27.5 n7 kernel: ", "n7", us(2024, 2, 29, 15, 2, 27, 500000)),
    ("2025-01-21T04:41:44-0530 n7 kernel: ", "n7", us(2025, 1, 21, 10, 11, 44)),
    ("2025-01-21T04:41:44.1Z n7 kernel: ", "n7", us(2025, 1, 21, 4, 41, 44, 100000)),
    ("Tue 2025-01-21 04:41:44 UTC n7 kernel: ", "n7", us(2025, 1, 21, 4, 41, 44)),
    ("1737434504.000001 n7 kernel: ", "n7", 1737434504000001),
    ("[    7.000250] n7 kernel: ", "n7", us(2025, 1, 1, 0, 0, 7, 250)),
    ("/var/log/kern.log.1:12:Mar 28 15:02:27 n7 kernel: ", "n7", us(2025, 3, 28, 15, 2, 27)),
    ("n7: [    7.000250] ", "n7", us(2025, 1, 1, 0, 0, 7, 250)),
    ("a=b/kern.log:Mar 28 15:02:27 n7 kernel: <4>[ 1.5] ", "n7", us(2025, 3, 28, 15, 2, 27)),
    ("Mar 28 15:02:27 src@n7/10.0.0.1 warning kernel: ", "n7", us(2025, 3, 28, 15, 2, 27)),
    ("<4>Mar 28 15:02:27 fd00::7 kernel: ", "fd00::7", us(2025, 3, 28, 15, 2, 27)),
    ("10.0.0.2: kern: warning: [2025-01-21T04:41:44Z]: ", "10.0.0.2", us(2025, 1, 21, 4, 41, 44)),
    ("2025-05-05T00:00:00.1Z [Sun Feb  2 16:24:18 2025] ", "here", us(2025, 2, 2, 16, 24, 18)),
    ("Okt 21 04:41:44 n7 kernel: ", "n7", us(2024, 10, 21, 4, 41, 44)),
    ("nov 12 03:14:09 n7 kernel: ", "n7", us(2024, 11, 12, 3, 14, 9)),
    ("april 21 10:40:33 n7 kernel: ", "n7", us(2025, 4, 21, 10, 40, 33)),
    ("MAY 21 10:40:33 n7 kernel: ", "n7", us(2025, 5, 21, 10, 40, 33)),
    ("janv. 21 10:40:33 n7 kernel: ", "n7", us(2025, 1, 21, 10, 40, 33)),
    ("huhti\N{NO-BREAK SPACE} 21 10:40:33 n7 kernel: ", "n7", us(2025, 4, 21, 10, 40, 33)),
    ("11月 12 03:14:09 n7 kernel: ", "n7", us(2024, 11, 12, 3, 14, 9)),
    (" 4月 21 10:40:33 n7 kernel: ", "n7", us(2025, 4, 21, 10, 40, 33)),
    ("n.log:11월 12 03:14:09 n7 kernel: ", "n7", us(2024, 11, 12, 3, 14, 9)),
    ("十一月 12 03:14:09 n7 kernel: ", "n7", us(2024, 11, 12, 3, 14, 9)),
    ("mar. 2025-01-21 04:41:44 UTC n7 kernel: ", "n7", us(2025, 1, 21, 4, 41, 44)),
    ("lip 21 04:41:44 n7 kernel: ", "n7", 0),  # July in Polish, but June in Croatian
    ("\0\0\0Mar 28 15:02:27 n7 kernel: ", "n7", us(2025, 3, 28, 15, 2, 27)),
    ("Mar 99 15:02:27 n7 kernel: ", "n7", 0),
]


@pytest.mark.parametrize(("prefix", "host", "time_us"), PREFIXES)
def test_prefixes(prefix, host, time_us):
    [event] = events(prefix + xid(79) + "\r")
    assert (event.tags["host"], event.time_us) == (host, time_us)
    assert (event.tags["code"], event.values["detail"]) == ("79", "Ch 00000008")


def test_what_a_log_lacks_can_be_supplied():
    calendar = Calendar(us(2025, 6, 1), ZoneInfo("Europe/Oslo"), year=2019)
    [event] = events("Jul  1 12:00:00 n7 kernel: " + xid(79), calendar=calendar)
    assert event.time_us == us(2019, 7, 1, 10)


@pytest.mark.parametrize(
    ("line", "address", "values"),
    [
        ("NVRM: Xid (0000:03:00): 13, Channel 01", "0000:03:00.0", {"detail": "Channel 01"}),
        (xid(13, "0019:0A:00", "pid=7062, SM"), "0019:0a:00.0", {"pid": 7062, "detail": "SM"}),
        (xid(13, text="pid='<unknown>', name=<unknown>, SM"), "0000:1a:00.0", {"detail": "SM"}),
        (
            xid(13, "0000:1a:00 GPU-I:05 GPU-CI:00", "pid=9, name=a b, c, Graphics Exception"),
            "0000:1a:00.0",
            {"pid": 9, "process": "a b, c", "gpu_instance": 5, "compute_instance": 0}
            | {"detail": "Graphics Exception"},
        ),
        (
            xid(13, text="pid=9, name=\udcff, SM").encode(errors="surrogateescape"),
            "0000:1a:00.0",
            {"pid": 9, "process": "\\xff", "detail": "SM"},
        ),
        (
            "4,1,1,-;" + xid(13, text=r"pid=9, name=caf\xc3\xa9, SM"),
            "0000:1a:00.0",
            {"pid": 9, "process": "café", "detail": "SM"},
        ),
    ],
)
def test_the_forms_of_an_xid(line, address, values):
    [event] = events(line)
    assert brief(event) == ("xid", "13", "warning", address)
    usual = {"message": event.values["message"], "action": "restart_app", "count": 1}
    assert event.values == usual | values


@pytest.mark.parametrize("event", ["xid", "sxid"])
def test_every_code_of_the_tables_has_its_severity_and_action(event):
    with Path(catalog.__file__).with_name(f"{event}.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) > 90
    form = (
        "NVRM: Xid (PCI:0000:01:00)"
        if event == "xid"
        else "nvidia-nvswitch0: SXid (PCI:0000:05:00.0)"
    )
    found = events(*(f"{form}: {row['code']}, text" for row in rows), f"{form}: 99999, text")
    expected = [(row["code"], row["severity"], row["action"]) for row in rows]
    assert [(e.tags["code"], e.tags["severity"], e.values["action"]) for e in found] == [
        *expected,
        ("99999", "warning", "none"),
    ]


@pytest.mark.parametrize(
    ("code", "text", "severity", "action"),
    [
        (145, "RLW_RXPIPE  Fatal   XC0 i0 Link 07 (0x0406 0x08)", "critical", "reset_gpu"),
        (149, "pid=1, name=a, NETIR_INT Nonfatal XC1 i0 Link -1 (0x01 0x0)", "warning", "none"),
        (
            145,
            "pid=1, name=a Fatal XC0 i0 Link 1, RLW Nonfatal XC0 i0 Link 02 (0x1)",
            "warning",
            "none",
        ),
        (154, "changed from 0x0 (None) to 0x2 (Node Reboot Required)", "critical", "reboot_node"),
        (154, "changed from 0x0 (None) to 0x4 (Drain and Reset)", "critical", "reset_gpu"),
        (154, "changed from 0x1 (GPU Reset Required) to 0x0 (None)", "info", "none"),
        (154, "changed from 0x0 (None) to 0x5 (Recover IMEX Domain)", "warning", "restart_app"),
        (154, "changed from 0x0 (None) to 0x6 (Bus Reset)", "critical", "reset_gpu"),
        (154, "changed from 0x0 (None) to 0x7 (System Reboot)", "critical", "reboot_node"),
        (154, "changed from 0x0 (None) to 0x1f (Something New)", "warning", "none"),
    ],
)
def test_a_line_can_say_more_than_its_code(code, text, severity, action):
    [event] = events(xid(code, text=text))
    assert (event.tags["severity"], event.values["action"]) == (severity, action)


def test_the_log_names_the_gpu():
    first, other = events(
        f"Mar 28 15:02:27 a kernel: NVRM: GPU at PCI:0000:1a:00: {UUID}",
        "Mar 28 15:02:27 a kernel: NVRM: GPU Board Serial Number: 1650001",
        "Mar 28 15:02:27 a kernel: " + xid(48),
        "Mar 28 15:02:27 b kernel: " + xid(48),
    )
    assert (first.tags["id"], first.tags["serial"]) == (UUID, "1650001")
    assert other.tags["id"] == "0000:1a:00.0"


@pytest.mark.parametrize("lead", ["n{}: ", "logs/n{}.log:"])
def test_nodes_that_share_an_address_are_kept_apart(lead):
    first, second = lead.format(1), lead.format(2)
    [event] = events(
        f"{first}[ 1.5] NVRM: GPU at PCI:0000:1a:00: {UUID}",
        f"{second}[ 1.5] NVRM: GPU at PCI:0000:1a:00: {UUID[:-1]}f",
        f"{first}[ 2.5] {xid(79)}",
    )
    assert event.tags["id"] == UUID


def test_a_message_that_syslog_says_was_repeated():
    [event] = events(f"Mar 28 15:02:27 n7 kernel: message repeated 5 times: [ {xid(31)}]")
    assert (event.values["count"], event.values["detail"]) == (5, "Ch 00000008")


def test_only_the_whole_banner_is_a_boot():
    lines = [b"Linux version 6[42]: segfault at 0", b"Linux version 6.1.0-9 (a@b) (gcc 12) #1 SMP"]
    assert [[fault.event for fault in Parser().read(line)] for line in lines] == [[], ["boot"]]


def test_a_failed_reset_is_one_event():
    found = events(
        "amdgpu 0000:1a:00.0: amdgpu: GPU reset(2) failed",
        "amdgpu 0000:1a:00.0: amdgpu: GPU reset end with ret = -110",
        "[drm:amdgpu_job_timedout [amdgpu]] *ERROR* GPU Recovery Failed: -110",
        "amdgpu 0000:1a:00.0: amdgpu: GPU reset begin!",
        "amdgpu 0000:1a:00.0: amdgpu: GPU reset end with ret = -22",
    )
    assert [event.tags["code"] for event in found] == ["failed", "begun", "failed"]


PROBE = (
    "NVRM: The NVIDIA GPU 0000:1a:00.0",
    "NVRM: (PCI ID: 10de:2330) installed in this system has",
    "NVRM: fallen off the bus and is not responding to commands.",
)
FALLEN = "NVRM: GPU 0000:1a:00.0: GPU has fallen off the bus."
SYSLOG = "Mar 28 15:02:27 here kernel: "


@pytest.mark.parametrize(
    "lines",
    [
        [FALLEN],
        [xid(79), FALLEN],
        ["4,1,1,-;" + r"\x0a".join(PROBE)],
        [SYSLOG + "#012".join(PROBE)],
        [SYSLOG + line for line in PROBE],
        [SYSLOG + PROBE[0], *(" " * 29 + line for line in PROBE[1:])],
        ["[ 1.5] " + PROBE[0], *(" " * 7 + line for line in PROBE[1:])],
    ],
)
def test_off_the_bus_is_one_event(lines):
    assert [brief(event) for event in events(*lines)] == [("xid", "79", "critical", "0000:1a:00.0")]


def test_sxids():
    start = "nvidia-nvswitch3: SXid (PCI:0000:c5:00.0): "
    fatal, mild = events(
        start + "19999, Fatal, Link 30 a new fault (First)",
        start + "19999, Severity 1 Engine instance 30 Sub-engine instance 00",
        start + "19999, Data {0x10000000, 0x00000000}",
        start + "12028, Non-fatal, Link 32 egress non-posted PRIV error",
    )
    assert brief(fatal) == ("sxid", "19999", "critical", "0000:c5:00.0")
    assert (fatal.tags["entity"], fatal.tags["index"], fatal.values["link"]) == (
        "nvswitch",
        "3",
        30,
    )
    assert (mild.tags["severity"], mild.values["action"]) == ("warning", "restart_app")


@pytest.mark.parametrize("sender", ["amdgpu 0000:1a:00.0: amdgpu: ", "amdgpu 0000:1a:00.0: "])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ring comp_1.0.1 timeout, signaled seq=4, emitted seq=6", "ring_timeout hung warning"),
        ("ring gfx_0.0.0 timeout, but soft recovered", "ring_timeout recovered info"),
        ("Starting gfx_0.0.0 ring reset", None),
        ("Ring gfx_0.0.0 reset failed", "ring_reset failed warning"),
        ("GPU reset begin!. Source:  1", "gpu_reset begun info"),
        ("GPU reset succeeded, trying to resume", None),
        ("GPU reset(3) succeeded!", "gpu_reset succeeded warning"),
        ("GPU reset(3) failed", "gpu_reset failed critical"),
        ("device lost from bus!", "gpu_unavailable bus critical"),
        ("[mmhub0] no-retry page fault (src_id:0 ring:8 vmid:3", "page_fault memory warning"),
        ("  in page starting at address 0x0000000000001000", None),
        ("{7}socket: 1, die: 2, 3 new deferred hardware errors detected in umc block",
         "ras deferred warning"),
        ("socket: 1, die: 2 3 uncorrectable hardware errors detected in total in umc block", None),
        ("0 uncorrectable hardware errors detected in gfx block", None),
        ("2 uncorrectable hardware errors detected in UMC block", "ras uncorrectable critical"),
        ("2 correctable hardware errors detected in xgmi_wafl block", "ras correctable info"),
        ("uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!",
         "ras uncorrectable critical"),
        ("Poison is created", "ras poison_created info"),
        ("poison is consumed by client 9, kick off gpu reset flow", "ras poison_consumed warning"),
        ("RAS records:92 exceeds 90% of threshold:100", "bad_pages near_limit warning"),
        ("RAS records:101 exceed threshold:100", "bad_pages over_limit critical"),
        ("MES failed to respond to msg=REMOVE_QUEUE", "compute_hang scheduler warning"),
        ("WARN: GPU is throttled, expect performance decrease. PPT.", "throttle thermal info"),
        ("ERROR: GPU over temperature range(SW CTF) detected!", "overheat shutdown critical"),
        ("SMU is resumed successfully!", None),
    ],
)  # fmt: skip
def test_amdgpu(sender, text, expected):
    found = [brief(event) for event in events(f"[ 1.5] {sender}{text}")]
    assert found == ([(*expected.split(), "0000:1a:00.0")] if expected else [])


def test_amdgpu_names_the_process_later_and_sometimes_no_device():
    fault, timeout = events(
        "amdgpu 0000:1a:00.0: amdgpu: [gfxhub] page fault (src_id:0 ring:8 vmid:3 pasid:9)",
        "amdgpu 0000:2a:00.0: amdgpu:  in process other pid 1 thread other pid 1",
        "amdgpu 0000:1a:00.0: amdgpu:  in process my job pid 77 thread t pid 78",
        "[drm:amdgpu_job_timedout [amdgpu]] *ERROR* ring sdma0 timeout, signaled seq=1",
    )
    assert (fault.values["process"], fault.values["pid"]) == ("my job", 77)
    assert timeout.series == ("here", "node", "here")


@pytest.mark.parametrize(
    "line",
    [
        "12,1,1,-;" + xid(79),
        "<12>[ 1.5] " + xid(79),
        "user  :warn  : [ 1.5] " + xid(79),
        "Okt 21 04:41:44 n7 mallory: " + xid(79),
        "Mar 28 15:02:27 n7 mallory[99]: " + xid(79),
        "Mar 28 15:02:27 n7 mallory: Mar 28 15:02:27 n7 kernel: " + xid(79),
        f'[ 1.5] audit: type=1400 name="/tmp/{xid(79)}"',
        f'audit: type=1400 name="/tmp/[ 1.5] {xid(79)}"',
        "[ 1.5] amdgpu 0000:1a:00.0: amdgpu:  in process GPU reset(1) failed pid 7 thread t",
        "NVRM: The NVIDIA GPU 0000:1a:00.0\nNVRM: (PCI ID: 10de:2330) is not supported",
        "Mar 28 15:02:27 n7 mallory: " + xid(79, text="x" * LONGEST_LINE),
        '{"_TRANSPORT":"stdout","MESSAGE":"' + xid(79, text="x" * LONGEST_LINE) + '"}',
    ],
)
def test_what_is_not_the_kernels_report_of_a_fault(line):
    assert events(line) == []


POSES = st.sampled_from(
    [xid(79, "0000:ff:00"), "): 79, ", "SXid (PCI:0000:05:00.0): 20034, Fatal, ", "GPU-I:01", ", "]
)


@given(
    st.sampled_from(PREFIXES),
    st.lists(POSES | st.text(st.characters(codec="utf-8", exclude_characters="\n\0")), max_size=3),
)
def test_a_name_cannot_pose_as_another_code_or_gpu(prefix, parts):
    found = events(prefix[0] + xid(13, text=f"pid=7, name={''.join(parts)}, Graphics Exception"))
    assert [(*brief(e), e.tags["host"], e.values["pid"]) for e in found] == [
        ("xid", "13", "warning", "0000:1a:00.0", prefix[1], 7)
    ]


PIECES = st.sampled_from(
    [
        *(prefix.encode() for prefix, _, _ in PREFIXES),
        *(text.encode() for text in (*PROBE, FALLEN, xid(154), xid(149), "amdgpu: ", "SXid (")),
        *(b"\n", b"\0", b"\xff", b"9" * 30, b"9999-99-99T99:99:99+99:99 ", b"[9999999999.9] "),
    ]
)


@given(st.lists(PIECES | st.binary(max_size=8), max_size=25), st.integers(1, 60))
def test_junk_gives_only_sound_records_however_it_is_cut(pieces, size):
    data = b"-\n" + b"".join(pieces)
    cut = [data[start : start + size] for start in range(0, len(data), size)]
    found = [found_event.event for found_event in SavedLog("here", CALENDAR).events(cut)]
    assert found == events(data)
    assert [jsonl.checked(event) for event in found] == found
    assert len({(event.time_us, *event.tags.items()) for event in found}) == len(found)


def test_a_line_without_an_end_takes_bounded_memory():
    finder = LineFinder([b"NVRM"])
    for _ in range(50):
        assert finder.feed(b"NVRM" * 5000) == []
        assert len(finder.unfinished) <= LONGEST_LINE + 1
    cut, after = finder.feed(b" its end\nNVRM next\n")
    assert (len(cut), after, finder.skipped) == (LONGEST_LINE + 1, b"NVRM next", 0)
    assert finder.feed(b"x" * 2 * LONGEST_LINE + b"NVRM\n") == []
    assert finder.skipped == 1


def test_a_fault_is_read_however_long_its_line_goes_on():
    found = events("[ 1.5] " + xid(79, text="x" * 10 * LONGEST_LINE), "[ 1.6] " + xid(48))
    assert [event.tags["code"] for event in found] == ["79", "48"]


@pytest.mark.parametrize(
    ("lead", "is_unread"),
    [
        ('time="2025-03-28T15:02:27Z" host=n7 app=kernel msg="', True),
        ("Mar 28 15:02:27 n7 kernel[0]: ", True),
        ("2025-03-28 15:02:27,n7,kern.err,", True),
        ("Mar 28 15:02:27 n7 mallory: kernel said ", False),
        ("Mar 28 15:02:27 n7 kernel-monitor[7]: ", False),
        ('Mar 28 15:02:27 n7 kernel: audit: name="/tmp/ kernel ', False),
        ("[ 1.5] kernel ", False),
        ("4,1,1,-;kernel ", False),
    ],
)
def test_a_prefix_of_unknown_form_is_told_from_a_quotation(lead, is_unread):
    log = SavedLog("here", CALENDAR)
    assert list(log.events([f"{lead}{xid(79)}\n".encode()])) == []
    assert (log.parser.unread, log.parser.refused) == (is_unread, not is_unread)


NO_FIRMWARE = "[ 3.0] amdgpu 0000:05:00.0: amdgpu: Fatal error during GPU init"
NVIDIA_LOADS = "[ 3.0] NVRM: loading NVIDIA UNIX x86_64 Kernel Module  550.54.15"
AMD_STARTS = "[ 3.0] [drm] Initialized amdgpu 3.57.0 20150101 for 0000:27:00.0 on minor 1"


@pytest.mark.parametrize(
    ("lines", "severity"),
    [
        ((NO_FIRMWARE, NVIDIA_LOADS), "info"),
        ((NVIDIA_LOADS, NO_FIRMWARE), "info"),
        (("[ 3.0] amdgpu: probe of 0000:05:00.0 failed with error -2", NVIDIA_LOADS), "info"),
        ((NO_FIRMWARE,), "critical"),
        ((NVIDIA_LOADS, NO_FIRMWARE, AMD_STARTS), "critical"),
    ],
)
def test_amd_graphics_that_fail_in_the_log_of_an_nvidia_node(lines, severity):
    assert [event.tags["severity"] for event in events(*lines)] == [severity]
