"""Tests that every reader of users' files decodes them alike, and names a binary file alike."""

import bz2
import codecs
import gzip
import lzma

import pytest

from gpustream import files
from gpustream.errors import GpustreamError
from gpustream.faults.kernel_log.forms import NotAKernelLog
from gpustream.faults.kernel_log.saved import SavedLog
from gpustream.faults.kernel_log.times import Calendar
from gpustream.sources.kernel_log.inspection import LogInspection
from gpustream.sources.kernel_log.log_file import LogFile
from gpustream.sources.kernel_log.rotation import RotatedFiles
from tests.support.logs import xid

TEXT = "größe: 1\nsecond line\n"
ENCODED = {
    "UTF-8": TEXT.encode(),
    "UTF-8 with a BOM": TEXT.encode("utf-8-sig"),
    "UTF-16LE": codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le"),
    "UTF-16BE": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
}
NOT_TEXT = {
    "compressed with zstd": b"\x28\xb5\x2f\xfd" + bytes(range(40)),
    "a zip archive": b"PK\x03\x04" + bytes(range(40)),
    "a tar archive": b"kern.log".ljust(257, b"\0") + b"ustar\0",
    "in UTF-16 with no byte order mark": TEXT.encode("utf-16-le"),
    "in UTF-32": TEXT.encode("utf-32"),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kern.log"


def scan(path):
    with path.open("rb") as file:
        return list(SavedLog("n1", Calendar(10**15)).events(files.utf8_chunks(file)))


@pytest.mark.parametrize("encoding", ENCODED)
@pytest.mark.parametrize("strict", [False, True])
def test_a_small_file_gives_the_same_text_in_each_encoding(path, encoding, strict):
    path.write_bytes(ENCODED[encoding])
    assert files.read_small_text(path, strict=strict) == TEXT


@pytest.mark.parametrize("encoding", ENCODED)
@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_a_stream_gives_the_same_text_in_each_encoding(path, encoding, compress):
    path.write_bytes(compress(ENCODED[encoding]))
    with path.open("rb") as file, files.open_text(file) as text:
        assert text.read() == TEXT
    with path.open("rb") as file:
        assert b"".join(files.utf8_chunks(file)).decode("utf-8-sig") == TEXT


def test_utf16_may_arrive_a_byte_at_a_time():
    single_bytes = (bytes([byte]) for byte in ENCODED["UTF-16LE"])
    assert b"".join(files.as_utf8(single_bytes)) == TEXT.encode()


def test_a_code_page_is_never_guessed(path):
    path.write_bytes(f"first\n{TEXT}".encode("latin-1"))
    assert files.read_small_text(path).splitlines()[1] == "gr\ufffd\ufffde: 1"
    with pytest.raises(files.NotText, match="not UTF-8") as caught:
        files.read_small_text(path, strict=True)
    assert caught.value.line == 2


def test_the_boms_of_joined_lists_are_dropped(path):
    path.write_bytes(ENCODED["UTF-8 with a BOM"] * 2)
    assert files.read_small_text(path) == TEXT * 2


def test_a_small_file_may_reach_its_limit_but_not_pass_it(path):
    path.write_bytes(b"x" * 1024)
    assert len(files.read_small_text(path, 1024)) == 1024
    path.write_bytes(b"x" * 1025)
    with pytest.raises(ValueError, match="larger than 1 KiB"):
        files.read_small_text(path, 1024)


def test_a_token_that_begins_like_bzip2_is_still_text(path):
    path.write_text("BZh9xK2mQ7")
    assert files.read_small_text(path, strict=True) == "BZh9xK2mQ7"


def test_a_small_file_is_not_decompressed(path):
    path.write_bytes(gzip.compress(b"host: n1\n"))
    with pytest.raises(ValueError, match=r"compressed with gzip; .*`zcat FILE > NEW_FILE`"):
        files.read_small_text(path)


@pytest.mark.parametrize("name", NOT_TEXT)
def test_every_reader_names_a_binary_file_alike_and_only_scan_advises_scan(path, name):
    path.write_bytes(NOT_TEXT[name])
    advice = f"is {name}.*> NEW_FILE`$"
    with pytest.raises(ValueError, match=advice):
        files.read_small_text(path)
    with path.open("rb") as file, pytest.raises(GpustreamError, match=advice):
        files.open_text(file)
    with pytest.raises(GpustreamError, match=advice):
        LogInspection(path).feed(NOT_TEXT[name])
    with pytest.raises(NotAKernelLog, match=rf"{name}.*\| gpustream scan -`$"):
        scan(path)


def test_scan_reads_a_log_in_utf16_and_the_source_says_that_it_cannot(path):
    path.write_bytes(data := f"{xid(79)}\n".encode("utf-16"))
    assert [found.event.tags["code"] for found in scan(path)] == ["79"]
    with pytest.raises(GpustreamError, match="UTF-16, which `gpustream scan` reads"):
        LogInspection(path).feed(data)


def test_a_rotated_file_in_utf16_is_a_gap(path):
    path.write_text("the live log\n")
    path.with_name("kern.log.1").write_bytes(f"{xid(79)}\n".encode("utf-16"))
    rotated, live = RotatedFiles(path), LogFile(path)
    assert rotated.written_since(0, live) == []
    live.close()
    assert rotated.gap.endswith("kern.log.1 is text in UTF-16")
