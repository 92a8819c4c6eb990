import resource
import signal

import pytest

from gpustream.formats import csv, jsonl
from gpustream.sinks.file import File, FileOptions
from tests.support.records import sample

RECORDS = [sample(t, up=1) for t in range(100)]


def contents(folder):
    """Oldest first."""
    return [path.read_bytes() for path in sorted(folder.iterdir(), reverse=True)]


async def test_rotation_keeps_whole_lines_in_order_within_the_size(tmp_path):
    sink = File(FileOptions(path=tmp_path / "new/out", max_size=1024, keep=3))
    await sink.write(RECORDS[:7])
    await sink.write(RECORDS[7:])
    files = contents(tmp_path / "new")
    assert len(files) == 4
    assert all(900 < len(data) <= 1024 and data.startswith(b'{"v"') for data in files[:-1])
    assert jsonl.encode_lines(RECORDS).endswith(b"".join(files))


async def test_each_csv_file_has_one_header(tmp_path):
    sink = File(FileOptions(path=tmp_path / "out", format="csv", max_size=2048))
    for record in RECORDS:
        await sink.write([record])
    files = contents(tmp_path)
    assert len(files) > 1
    assert all(data.startswith(csv.HEADER) for data in files)
    assert b"".join(data.removeprefix(csv.HEADER) for data in files) == csv.encode_lines(RECORDS)


async def test_a_record_larger_than_the_size_gets_a_file_to_itself(tmp_path):
    records = [RECORDS[0], sample(1, note="x" * 5000), RECORDS[2]]
    await File(FileOptions(path=tmp_path / "out", max_size=1024)).write(records)
    assert contents(tmp_path) == [jsonl.encode_lines([record]) for record in records]


async def test_it_appends_after_a_torn_line_and_follows_logrotate(tmp_path):
    (path := tmp_path / "out").write_bytes(b'{"v":1,"ki')
    sink = File(FileOptions(path=path))
    await sink.write(RECORDS[:1])
    path.rename(tmp_path / "out.1")
    await sink.write(RECORDS[1:2])
    assert contents(tmp_path) == [
        b'{"v":1,"ki\n' + jsonl.encode_lines(RECORDS[:1]),
        jsonl.encode_lines(RECORDS[1:2]),
    ]


async def test_a_write_that_does_not_fit_leaves_no_trace(tmp_path):
    sink = File(FileOptions(path=tmp_path / "out"))
    await sink.write(RECORDS[:1])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            await sink.write(RECORDS[1:])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    await sink.write(RECORDS[1:])
    assert contents(tmp_path) == [jsonl.encode_lines(RECORDS)]
