import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustream.fields import rdc
from gpustream.formats.prometheus import counters
from gpustream.formats.prometheus.dcgm import Dcgm, Style
from gpustream.formats.prometheus.dialect import ScrapeInput
from gpustream.formats.prometheus.native import Native
from gpustream.formats.prometheus.rdc import Rdc
from gpustream.formats.prometheus.tally import Tally
from gpustream.formats.prometheus.text import Page
from gpustream.records import Record
from gpustream.wording import printable
from tests.support.records import sample, tags
from tests.support.scraping import series_of

WINDOWS = {counters.XID_COUNT: 300.0, counters.CLOCK_EVENTS_COUNT: 10.0}
CLEAN = "DCGM_FI_DEV_GPU_TEMP, gauge, Heat (in C, whole).\nDCGM_FI_DRIVER_VERSION, label, Driver\n"


def render(dialect, samples, tally=None, now=0.0):
    dialect.write(page := Page(), ScrapeInput(samples, [], [], tally or Tally(), now))
    return series_of(page.encode().decode())


def dcgm(*names, devices="f"):
    rows = counters.parse("".join(f"{name}, gauge, x\n" for name in names)).rows
    return Dcgm(rows, Style("Hostname", False, False, devices, WINDOWS))


def part(entity, number, **values):
    own = {"entity": entity, "id": f"GPU-0/{number}", "parent": "GPU-0", "profile": "1c.3g.40gb"}
    key = {"mig": "gpu_instance_id"}.get(entity, f"{entity}_id")
    return Record("sample", 0, tags() | own | {key: str(number)}, values)


@given(st.text(st.characters(codec="utf-8"), min_size=1), st.text(min_size=1))
def test_any_text_comes_back_from_a_label_and_any_name_is_one(text, name):
    record = Record("sample", 0, tags() | {"note": text, f"_{name}": "x"}, {f"f{name}": 1.5})
    [[(labels, value)]] = [v for k, v in render(Native(), [record]).items() if k[10:11] == "f"]
    escaped = "\n".join(map(printable, text.split("\n")))
    assert (labels["note"], value, len(labels)) == (escaped, 1.5, 6)


@given(st.integers(0, 2**50), st.integers(0, 2**52))
def test_dcgms_integers_come_back_exactly(millijoules, used):
    record = sample(0, energy_joules=millijoules / 1000, memory_used_bytes=used)
    found = render(dcgm("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", "DCGM_FI_DEV_FB_USED"), [record])
    assert [own[0][1] for own in found.values()] == [millijoules, used >> 20]


@given(st.text())
def test_a_counters_file_is_read_or_refused_with_a_reason(text):
    try:
        assert counters.parse(CLEAN + text).rows[0].name == "DCGM_FI_DEV_GPU_TEMP"
    except ValueError as error:
        assert str(error).startswith("line ")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(", g", ",\tg").replace("TEMP,", "TEMP\t,"),
        CLEAN.replace(", gauge, ", "\tgauge\t").replace(", label, ", "\tlabel\t"),
        CLEAN.replace(", gauge, ", ";Gauge;"),
        CLEAN.replace("Heat (in C, whole).", '"Heat (in C, whole)."'),
        '  # indented, with, commas\n \t\n,,\n"# quoted, by a spreadsheet",,\n' + CLEAN,
        CLEAN + "DCGM_FI_DEV_GPU_TEMP_CELSIUS, counter, The first row of a field stands\n",
    ],
)
def test_a_counters_file_as_people_save_it(text):
    assert counters.parse(text) == counters.parse(CLEAN)
    assert counters.parse(text).rows[0].about == "Heat (in C, whole)."


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("DCGM_FI_DEV_GPU_UTIL, gage, x", "line 3: 'gage' is no Prometheus type; did you mean"),
        ("DCGM_FI_DEV_GPU_UTIL", "line 3: expected a field, a type"),
        ("DCGM_DEV_GPU_UTIL, gauge, x", "did you mean DCGM_FI_DEV_GPU_UTIL"),
        ("DCGM_FI_DEV_BRAND, gauge, x", "is text, so its type must be label"),
    ],
)
def test_a_bad_row_is_named(line, said):
    with pytest.raises(ValueError, match=said):
        counters.parse(CLEAN + line)


def test_the_names_of_1x():
    names = ("dcgm_gpu_temp", "dcgm_gpu_utilization", "dcgm_fi_prof_sm_active", "dcgm_xid_errors")
    record = sample(0, temperature_celsius=50.0, gpu_util_percent=9.0, sm_active_percent=25.0)
    found = render(dcgm(*names), [record])
    assert {name: own[0][1] for name, own in found.items()} == dict(
        zip(names, (50, 9, 0.25), strict=False)
    )


@pytest.mark.parametrize(
    ("devices", "expected"),
    [("f", [("0", "2"), ("0", "9"), ("1", None)]), ("g", [("0", None), ("1", None)])],
)
def test_instances_stand_for_their_gpu_and_repeat_its_power(devices, expected):
    samples = [sample(0, gpu, power_watts=70.0, memory_used_bytes=9 << 20) for gpu in (0, 1)]
    samples += [part("mig", 2, memory_used_bytes=1 << 20), part("mig", 9, up=1)]
    found = render(dcgm("DCGM_FI_DEV_POWER_USAGE", "DCGM_FI_DEV_FB_USED", devices=devices), samples)
    power, used = found.values()
    assert [(labels["gpu"], labels.get("GPU_I_ID")) for labels, _ in power] == expected
    if devices == "f":
        assert [(labels.get("GPU_I_PROFILE"), mib) for labels, mib in used] == [
            ("3g.40gb", 1),
            (None, 9),
        ]


def test_the_windowed_counts_rise_and_fall():
    dialect, tally = dcgm(counters.XID_COUNT, counters.CLOCK_EVENTS_COUNT), Tally()
    xid = Record("event", 0, tags(event="xid", code="13"), {"count": 3})
    for now, record in ((0, xid), (100, xid), (295, sample(0, clock_event_reasons=0x44))):
        dialect.observe(record, tally, now)

    def counts(now):
        found = render(dialect, [sample(0, clock_event_reasons=0)], tally, now).values()
        return [(k.get("xid") or k.get("clock_event"), n) for own in found for k, n in own]

    assert counts(299) == [("13", 6), ("power_cap", 1), ("hw_thermal", 1)]
    assert counts(310) == [("13", 3), (None, 0)]
    assert counts(401) == [(None, 0), (None, 0)]


def test_a_name_for_one_link_is_that_links_on_its_gpu():
    samples = [sample(0, up=1), *(part("link", n, link_rx_bytes=2048 * n) for n in (1, 2))]
    dialect = Rdc((rdc.find("RDC_FI_XGMI_2_READ_KB"), rdc.find("RDC_FI_XGMI_5_READ_KB")), None)
    assert render(dialect, samples) == {"xgmi_2_read": [({"gpu_index": "0"}, 4)]}


def test_rdcs_indexes_stay_apart_on_a_node_with_both_vendors():
    gpus = [tags(n, vendor=v) | {"id": f"{v}{n}"} for v in ("nvidia", "amd") for n in range(2)]
    found = {gpu: index for (_, gpu), index in rdc.gpu_indexes(gpus).items()}
    assert found == {"amd0": 0, "amd1": 1, "nvidia0": 2, "nvidia1": 3}
