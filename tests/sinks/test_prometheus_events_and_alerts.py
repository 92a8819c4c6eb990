"""What a scraper sees of events and alerts."""

from gpustream import node
from gpustream.formats.prometheus import tally as tally_module
from gpustream.formats.prometheus.scrapers import Scrapers
from gpustream.formats.prometheus.tally import Tally
from gpustream.records import Record
from tests.standins import nvml as codes
from tests.support.records import tags
from tests.support.scraping import Endpoint, series_of
from tests.support.servers import Prometheus
from tests.support.waiting import eventually


def xid(code, age_seconds=0, severity="critical"):
    own = tags(event="xid", code=str(code), severity=severity)
    return Record("event", node.now_us() - age_seconds * 10**6, own, {"count": 1})


def test_the_real_prometheus_sees_the_first_xid_and_each_dialects_alerts(nvml, start, tmp_path):
    ends = {dialect: Endpoint() for dialect in ("gpustream", "dcgm", "rdc")}
    sinks = [
        {"type": "prometheus", "name": name, "dialect": name, "listen": end.address}
        for name, end in ends.items()
    ]
    sinks[1]["dcgm"] = {"rows": ["DCGM_EXP_XID_ERRORS_TOTAL, counter, Xids"]}
    source = {"type": "nvml", "interval": "200ms"}
    start(sources=[source], transforms=[{"type": "health"}], sinks=sinks)
    jobs = {name: {"static_configs": [{"targets": [end.address]}]} for name, end in ends.items()}
    with Prometheus(tmp_path, jobs) as server:
        eventually(lambda: len(server.query('gpustream_alerts{severity="critical"}')) == 3)
        nvml.gpus[1].raise_event(codes.XID, 119)
        eventually(lambda: server.query('increase(gpustream_events_total{code="119"}[1m]) >= 1'))
        eventually(lambda: server.query('increase(DCGM_EXP_XID_ERRORS_TOTAL{xid="119"}[1m]) >= 1'))
        eventually(lambda: len(server.query('gpustream_alert{code="119"}')) == 3)
    # Someone who looks for the first time gets the count as it is.
    found = series_of(ends["gpustream"].text())["gpustream_events_total"]
    assert [count for labels, count in found if labels["event"] == "xid"] == [1]


def zeros(scrapers, name, is_prometheus=True):
    return sorted(key[2] for key in scrapers.note_scrape(name, is_prometheus))


def test_each_scraper_gets_each_zero_once():
    scrapers = Scrapers(tally := Tally())
    assert zeros(scrapers, "a") == zeros(scrapers, "b", is_prometheus=False) == []
    tally.add(xid(48))
    assert zeros(scrapers, "a") == ["48"]
    tally.add(xid(48))
    tally.add(xid(79))
    assert [zeros(scrapers, name) for name in "abab"] == [["79"], ["48", "79"], [], []]


def test_a_first_scrape_shows_a_rise_only_for_a_new_fault_just_after_the_start(monkeypatch):
    scrapers = Scrapers(tally := Tally())
    tally.add(xid(48, age_seconds=86400))
    tally.add(xid(79))
    assert zeros(scrapers, "a") == ["79"]
    assert zeros(scrapers, "curl", is_prometheus=False) == []
    later_us = node.now_us() + 3600 * 10**6
    monkeypatch.setattr(node, "now_us", lambda: later_us)
    tally.add(xid(79))
    assert zeros(scrapers, "a at a new address") == []


def test_mild_counts_make_room_before_critical_ones_and_it_is_said(monkeypatch, caplog):
    monkeypatch.setattr(tally_module, "MOST_COUNTERS", 200)
    tally = Tally()
    tally.add(xid(79))
    for code in range(1000, 2000):
        tally.add(xid(code, severity="info"))
    assert {"79", "1999"} <= {key[2] for key in tally.totals}
    assert len(tally.totals) <= 200
    assert len(tally.totals) + tally.evicted == 1001
    assert len(caplog.messages) == 1


def test_a_pipeline_that_serves_only_instances_fails_its_scrapes_without_any(start):
    end = Endpoint()
    sink = {"type": "prometheus", "listen": end.address, "dialect": "dcgm"}
    agent = start(sources=[{"type": "simulated"}], sinks=[sink | {"dcgm": {"devices": "i"}}])
    agent.wait_for(lambda: "no GPU has any" in end.text())
    assert (end.ask("/metrics").status, end.health()) == (503, 503)
    agent.wait_for_log("ERROR prometheus: `devices: i`")
