"""A saved kernel log in any form: lines, the journal's forms and bug reports."""

import importlib
from datetime import UTC

from gpustream.faults.kernel_log.forms import NotAKernelLog
from gpustream.faults.kernel_log.journal import DamagedLog
from gpustream.faults.kernel_log.saved import SavedLog
from gpustream.faults.kernel_log.times import Calendar
from tests.fuzz.common import check_records, samples_of
from tests.support.logs import xid

CALENDAR = Calendar(1_790_000_000_000_000, UTC, boot_us=1_780_000_000_000_000)


def seeds():
    faults = importlib.import_module("tests.faults.test_kernel_log_faults")
    yield from (path.read_bytes() for path in sorted(faults.LOGS.iterdir()))
    yield from samples_of("tests.faults.test_kernel_log_forms")
    for text in (*samples_of("tests.faults.test_kernel_log"), *samples_of(faults.__name__)):
        yield text + (xid(79).encode() if text.endswith((b" ", b";")) else b"") + b"\n"


def check(data):
    whole = read([data])
    check_records([found.event for found in whole or ()])
    size = len(data) // 3 + 1
    in_pieces = read(data[start : start + size] for start in range(0, len(data), size))
    assert in_pieces == whole, "the events depend on where a read ends"


def read(chunks):
    log = SavedLog("n1", CALENDAR)
    try:
        found = list(log.events(chunks))
    except (NotAKernelLog, DamagedLog):
        return None
    log.evidence.doubt()
    return found
