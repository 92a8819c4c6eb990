"""Checks that the quick decoder reads a recording exactly as the careful one does."""

import gzip
import json
import tempfile
from pathlib import Path
from unittest import mock

from hypothesis import example, given
from hypothesis import strategies as st

from gpustream.compact import CompactValues
from gpustream.errors import GpustreamError
from gpustream.formats import jsonl
from gpustream.formats.encoders import ENCODERS
from gpustream.recordings import reader
from gpustream.recordings.reader import Recording
from gpustream.recordings.table import Hints
from tests.support.records import event, sample, transform, write_recording

NUMBERS = {"up": 1, "power_watts": 612.4, "pcie_replays": 3, "custom": 2}
TEXTS = {"driver_version": "550.54", "custom": "a", "up": 1}
ODD_VALUES = [0, 7, -1, 85.0, -0.0, 1e300, 2**63, 2**64, 10**30, None, True, "", '"up":', [], "é"]
DAMAGE = [b"\xff", b"\0", b'"', b"}", b" ", b"\r", b"\xef\xbb\xbf", b',"newer":1', b"0", b"-"]


@st.composite
def lines(draw, usual):
    """Draw a line that is mostly a usual sample, and now and then differs in one way."""
    record = sample(draw(st.integers(0, 9)), draw(st.integers(0, 1)), **usual)
    data = json.loads(jsonl.encode(record))
    change = draw(st.sampled_from(["", "", "", "value", "order", "tag", "damage", "cut", "event"]))
    if change == "value":
        data["values"][draw(st.sampled_from(list(usual)))] = draw(st.sampled_from(ODD_VALUES))
    elif change == "order":
        data["values"] = dict(draw(st.permutations(list(usual.items()))))
    elif change == "tag":
        data["tags"]["host"] = draw(st.sampled_from(ODD_VALUES))
    separators = draw(st.sampled_from([(",", ":"), (", ", ": ")]))
    line = json.dumps(data, separators=separators, ensure_ascii=False).encode()
    if change in ("damage", "cut"):
        at = draw(st.integers(0, len(line)))
        return line[:at] + (
            draw(st.sampled_from(DAMAGE)) + line[at:] if change == "damage" else b""
        )
    return jsonl.encode(event(1)) if change == "event" else line


@st.composite
def recordings(draw):
    usual = draw(st.sampled_from([NUMBERS, TEXTS]))
    return b"\n".join(
        [*[jsonl.encode(sample(0, **usual))] * 3, *draw(st.lists(lines(usual), max_size=12))]
    )


def outcome(data, gives_compact):
    """Return all that a user could see: the output in every format, the log and the counts."""
    records, failure = [], None
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(reader.logger, "warning") as warning,
        # Only the lines after the first batch are fetched, and then decoded in groups.
        mock.patch.multiple(reader, _BATCH_CHARACTERS=0, _LINES_ALIKE=2),
    ):
        (path := Path(folder, "in")).write_bytes(data)
        recording = Recording(path, Hints("n1", gives_compact=gives_compact))
        try:
            while batch := recording.read():
                records += batch
                while gives_compact and recording.can_fetch:
                    for fetched in recording.fetch():
                        records += recording.decode_fetched(fetched)
        except GpustreamError as error:
            failure = str(error).replace(folder, "")
        recording.close()
    records += transform("{type: rate}").process(records)
    output = [encoder.encode(records) for encoder in ENCODERS.values()]
    log = [(call.args[0], *call.args[2:]) for call in warning.call_args_list]
    return output, log, failure, recording.lines, recording.bad, recording.lost


FIRST = jsonl.encode(sample(0, **NUMBERS)) + b"\n"


@given(recordings())
@example(FIRST * 3 + jsonl.encode(sample(1, **dict(reversed(NUMBERS.items())))))
@example(FIRST * 3 + jsonl.encode(sample(1, **NUMBERS)) + b"\n" + FIRST * 3)
@example(FIRST * 3 + FIRST.replace(b"612.4", b"-0"))
@example(FIRST * 3 + FIRST.replace(b"612.4", b"9007199254740993"))
@example(FIRST * 3 + FIRST.replace(b"612.4", b"1e999"))
@example(FIRST * 3 + FIRST.replace(b'"up":1', b'"custom":5,"up":1'))
@example(FIRST * 3 + FIRST.replace(b'"v":1', b'"v":true'))
@example(FIRST * 3 + FIRST[:-1] + b" " * reader.LONGEST_LINE + b"\n" + FIRST)
@example(gzip.compress(FIRST * 30 + b"{}\n" + FIRST, mtime=0)[:-12])
def test_the_quick_decoder_changes_no_output_error_or_line_number(data):
    assert outcome(data, gives_compact=True) == outcome(data, gives_compact=False)


def test_usual_samples_do_take_the_quick_decoder(tmp_path):
    for usual in (NUMBERS, TEXTS):
        path = write_recording(tmp_path / "in", [sample(second, **usual) for second in range(3)])
        recording = Recording(path, Hints("n1", gives_compact=True))
        assert [type(each.values) for each in recording.read()] == [dict, *[CompactValues] * 2]
        recording.close()
