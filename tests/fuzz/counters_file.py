"""dcgm-exporter's counters file. What it accepts must give a page that can be scraped."""

from gpustream.formats.prometheus import counters
from gpustream.formats.prometheus.dcgm import Dcgm, Style
from tests.fuzz.common import samples_of
from tests.fuzz.prometheus_page import scrape
from tests.support.records import sample

WINDOWS = {counters.XID_COUNT: 300.0, counters.CLOCK_EVENTS_COUNT: 10.0}
CONFIG = (
    "metrics:\n  fields:\n  - {name: DCGM_FI_DEV_GPU_TEMP, prometheusType: gauge, help: Heat}\n"
)
VALUES = {"temperature_celsius": 41.0, "power_watts": 70.5, "driver_version": "550.54"}


def seeds():
    yield from (counters.DEFAULT_COUNTERS.encode(), CONFIG.encode())
    yield from samples_of("tests.formats.test_prometheus")


def check(data):
    try:
        rows = counters.parse(data.decode(errors="replace")).rows
    except ValueError:
        return
    values = {row.source: 1 for row in rows} | VALUES
    dialect = Dcgm(rows, Style("Hostname", False, False, "f", WINDOWS))
    assert scrape(dialect, [sample(0, **values)]).keys() <= {row.name for row in rows}
