import codecs
import gzip

import pytest

from gpustream.formats import jsonl
from gpustream.sources.base import SourceContext
from gpustream.sources.replay import ReplayOptions, ReplaySource
from tests.support.agent import gpustream, json_lines, write_pipeline
from tests.support.records import alert, sample, write_recording

RECORDS = [sample(t, host="größe", up=1, power_watts=85.0) for t in range(3)]
CLEAN = jsonl.encode_lines(RECORDS)


def replay(folder, data, **options):
    (folder / "in").write_bytes(data)
    sources = [{"type": "replay", "path": "in", **options}]
    return gpustream("run", write_pipeline(folder, sources=sources, sinks=[{"type": "stdout"}]))


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        codecs.BOM_UTF8 + CLEAN.replace(b"\n", b"\r\n\r\n"),
        CLEAN.replace(b"85.0", b"85").rstrip(),
        CLEAN.decode().encode("utf-16"),
        gzip.compress(CLEAN, mtime=0),
    ],
    ids=["clean", "windows", "jq", "powershell", "gzip"],
)
def test_a_recording_comes_back_byte_for_byte(tmp_path, data):
    done = replay(tmp_path, data)
    assert (done.returncode, done.stdout, done.stderr) == (0, CLEAN.decode(), "")


def test_bad_lines_are_skipped_counted_and_reported_with_their_numbers(tmp_path):
    first, second, third = CLEAN.splitlines()
    bad = [first[:40], second.replace(b"gr", b"\xff"), b"x" * 3_000_000, b'{"a":' + b"[" * 99_999]
    done = replay(tmp_path, b"\n".join([first, *bad, second, b"\x1b[2J", third]))
    assert (done.returncode, done.stdout) == (1, CLEAN.decode())
    for number, why in [(2, "truncated"), (3, "UTF-8"), (4, "longer than"), (5, ""), (7, "")]:
        [said] = [line for line in done.stderr.splitlines() if f"line {number} skipped" in line]
        assert why in said
    assert "skipped 5 bad lines of 8" in done.stderr


SMI = "timestamp, index, power.draw [W]\n2025/12/25 04:00:00, 0, 70.50 W\n"
NAME_FIRST = "name, timestamp, power.draw [W]\nH100, 2025/12/25 04:00:00, 70.50 W\n"
DMON = "# gpu  pwr  sm\n    0  438  12\n"
DCGMI = "#Entity  POWER\nGPU 0    70.5\n"
TIMED_DCGMI = "".join(f"1780000000.5 {line}\n" for line in DCGMI.splitlines())
GOOD = CLEAN.decode()


@pytest.mark.parametrize(
    ("text", "lost"),
    [
        (GOOD + GOOD[:40] + "\n", 1),
        (GOOD[40:], 1),
        ("junk\n" * 6 + GOOD, 6),
        (GOOD + "junk\n", 1),
        (SMI + "2025/12/25 04:00:01, 0\n" + SMI, 1),
        (SMI + "\x01\x02 junk\n", 1),
        (NAME_FIRST + "H100, 2025/12/25 04:00:01, 7x\n", 1),
        (DMON + "    0  438\n", 1),
        (DCGMI + "GPU 0 7x\n", 1),
        (TIMED_DCGMI + "1780000001.5 GPU 0    7x\n", 1),
        (GOOD + GOOD[:40], 0),
        ("nohup: ignoring input\n" + GOOD, 0),
        ("Power of run 7\nTuesday\n" + SMI + "2025/12/25 04:0", 0),
        (SMI + "Unable to determine the device handle for GPU0000:1A:00.0: Unknown Error\n", 0),
        (SMI + "Failed to initialize NVML: Driver/library version mismatch\n^C\n" + SMI, 0),
        (DMON + "Unable to determine the device handle for GPU 0000:1A:00.0: GPU is lost.\n", 0),
        (DCGMI + "Error: Unable to read GPU 0 from the host engine. Return: -21\n", 0),
        (TIMED_DCGMI + "1780000001.5 Error: Host engine connection invalid/disconnected\n", 0),
    ],
)
async def test_only_lines_that_held_a_record_count_as_lost(tmp_path, caplog, text, lost):
    (tmp_path / "in").write_text(text)
    source = ReplaySource(ReplayOptions(path=tmp_path / "in"))
    assert source.figures() == {"records_skipped": 0}
    await source.open(SourceContext("n1"))
    while await source.read():
        pass
    await source.close()
    assert "skipped" in caplog.text
    assert source.figures() == {"records_skipped": lost}


@pytest.mark.parametrize("command", [["profile"], ["export", "--out", "."]])
def test_a_result_that_lacks_lines_is_given_and_then_fails(tmp_path, command):
    (tmp_path / "in").write_text(SMI + "2025/12/25 04:00:01, 0\n")
    done = gpustream(*command, "in", "--host", "n1", cwd=tmp_path)
    assert (done.returncode, "n1" in done.stdout) == (1, True)
    assert "the result is incomplete: 1 line of in could not be read" in done.stderr


def test_the_rules_that_raised_the_recorded_alerts_do_not_give_them_twice(tmp_path):
    def run(records, *rules):
        write_recording(tmp_path / "in", records)
        parts = {"sources": [{"type": "replay", "path": "in"}], "sinks": [{"type": "stdout"}]}
        transforms = [{"type": "threshold", "rules": list(rules)}]
        done = gpustream("run", write_pipeline(tmp_path, transforms=transforms, **parts))
        return [jsonl.decode(line.encode()) for line in done.stdout.splitlines()]

    def alerts(records):
        return [record for record in records if record.kind == "alert"]

    hot, busy = ({"name": name, "field": "power_watts", "above": 100} for name in ("hot", "busy"))
    recorded = run([sample(0, power_watts=500.0), sample(1, power_watts=50.0)], hot, busy)
    assert len(alerts(recorded)) == 4
    assert sorted(map(jsonl.encode, run(recorded, hot))) == sorted(map(jsonl.encode, recorded))
    assert run(alerts(recorded), hot) == alerts(recorded)


def test_a_file_of_something_else_fails_briefly(tmp_path):
    done = replay(tmp_path, b'{"time": 1}\n' * 5000)
    assert done.returncode == 1
    assert "holds none of gpustream's JSON lines" in done.stderr
    assert len(done.stderr.splitlines()) < 30


def test_a_binary_file_is_named_as_scan_names_it(tmp_path):
    done = replay(tmp_path, b"\x28\xb5\x2f\xfd" + bytes(range(256)))
    scanned = gpustream("scan", tmp_path / "in")
    assert done.returncode == 1
    for said in (done.stderr, scanned.stderr):
        assert " is compressed with zstd; " in said and "`zstdcat FILE " in said


def test_a_cut_archive_gives_what_it_has_and_fails(tmp_path):
    whole = jsonl.encode_lines([sample(t, up=t) for t in range(5000)])
    done = replay(tmp_path, gzip.compress(whole)[:-2000])
    assert done.returncode == 1
    assert f"cannot be read past line {done.stdout.count(chr(10))}" in done.stderr
    assert len(done.stdout) > len(whole) / 2
    assert whole.decode().startswith(done.stdout)


def test_a_recording_that_is_out_of_order_or_empty_gets_a_warning(tmp_path):
    records = [sample(5, up=1), sample(0, gpu=1, up=1), sample(1, up=1), sample(2, up=1)]
    done = replay(tmp_path, jsonl.encode_lines(records))
    assert (done.returncode, len(json_lines(done.stdout))) == (0, 4)
    assert "line 3 goes back in time" in done.stderr
    assert "2 samples came after newer ones" in done.stderr
    assert "is empty" in replay(tmp_path, b"\n").stderr


def test_standard_input_and_a_choice_of_kinds(tmp_path):
    sources = [{"type": "replay", "path": "/dev/stdin", "records": ["alert"]}]
    pipeline = write_pipeline(tmp_path, sources=sources, sinks=[{"type": "stdout"}])
    done = gpustream("run", pipeline, input=jsonl.encode_lines([*RECORDS, alert(1)]).decode())
    assert [record["kind"] for record in json_lines(done.stdout)] == ["alert"]


async def test_speed_holds_records_back_until_their_time(tmp_path):
    early_alert, now, soon = alert(10**9), sample(0, up=1), sample(10**5, up=1)
    path = write_recording(tmp_path / "in", [early_alert, now, soon, sample(10**9, up=1)])
    source = ReplaySource(ReplayOptions(path=path, speed=10**6))
    await source.open(SourceContext("n1"))
    seen = []
    while soon not in seen:
        seen += (await source.read()).records
    await source.close()
    assert seen == [early_alert, now, soon]


@pytest.mark.parametrize("command", [["export", "--out", "."], ["profile", "--json"]])
def test_commands_without_a_pipeline_read_json_lines_too(tmp_path, command):
    write_recording(tmp_path / "in", [sample(t, gpu_util_percent=50.0) for t in range(5)])
    done = gpustream(*command, "in", cwd=tmp_path)
    assert (done.returncode, "n1" in done.stdout) == (0, True), done.stderr


def test_a_long_recording_keeps_its_bytes_and_its_line_numbers(tmp_path):
    lines = [jsonl.encode(sample(t, up=1, power_watts=t / 3)) + b"\n" for t in range(6000)]
    lines[3333] = jsonl.encode(sample(3333, power_watts=1.0, up=1)) + b"\n"
    lines[4444] = lines[0]
    done = replay(tmp_path, b"".join([*lines[:5555], b"{\n", *lines[5555:]]))
    assert done.stdout.encode() == b"".join(lines)
    assert "line 4445 goes back in time" in done.stderr and "line 5556 skipped" in done.stderr
