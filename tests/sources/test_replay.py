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
    assert (done.returncode, done.stdout) == (0, CLEAN.decode())
    for number, why in [(2, "truncated"), (3, "UTF-8"), (4, "longer than"), (5, ""), (7, "")]:
        [said] = [line for line in done.stderr.splitlines() if f"line {number} skipped" in line]
        assert why in said
    assert "skipped 5 bad lines of 8" in done.stderr


def test_a_file_of_something_else_fails_briefly(tmp_path):
    done = replay(tmp_path, b'{"time": 1}\n' * 5000)
    assert done.returncode == 1
    assert "holds none of gpustream's JSON lines" in done.stderr
    assert len(done.stderr.splitlines()) < 30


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
    await source.open(SourceContext("n1", None, None))
    seen = []
    while soon not in seen:
        seen += (await source.read()).records
    await source.close()
    assert seen == [early_alert, now, soon]
