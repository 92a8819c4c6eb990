"""The page that gpustream serves, with any text in tags and names, read by the official client."""

import re

from gpustream.formats.prometheus.dialect import ScrapeInput
from gpustream.formats.prometheus.native import Native
from gpustream.formats.prometheus.tally import Tally
from gpustream.formats.prometheus.text import Page
from gpustream.records import Record
from tests.support.records import tags
from tests.support.scraping import series_of

# The client's parser is lenient, so each line is also held to the format's own grammar.
_NAME = r"[a-zA-Z_][a-zA-Z0-9_]*"
_LABEL = rf'{_NAME}="(?:[^"\\\n]|\\["\\n])*+"'
_LINE = re.compile(
    rf"# HELP {_NAME} (?:[^\\\n]|\\[\\n])*+"
    rf"|# TYPE {_NAME} (?:gauge|counter|histogram|summary|untyped)"
    rf"|{_NAME}(?:\{{{_LABEL}(?:,{_LABEL})*\}})? [-+.\w]+"
)


def seeds():
    yield b"my job|rack|power_watts|up"
    yield b'a"b\\n\n},c="d|__name__|power_watts_rate|power-watts'
    yield "é\u202e\x1b[2J|9|device_info|events_total".encode()


def check(data):
    text, tag, field, other = [*data.decode(errors="replace").split("|", 3), "", "", ""][:4]
    own = {tag: "x"} | tags() | {"note": text}
    found = scrape(Native(), [Record("sample", 0, own, {field: 2, other: "a text", "up": 1})])
    [(labels, value)] = found["gpustream_up"]
    assert value == 1
    assert labels.items() >= tags().items()
    if text.isprintable():
        assert labels.get("note", "") == text


def scrape(dialect, samples):
    dialect.write(page := Page(), ScrapeInput(samples, [], [], Tally(), 0.0))
    text = page.encode().decode()
    assert all(map(_LINE.fullmatch, text.split("\n")[:-1]))
    return series_of(text)
