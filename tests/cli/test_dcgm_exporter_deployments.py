"""`gpustream dcgm-exporter` with the counters files and settings that real deployments give it."""

import json
import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from gpustream.fields import equivalents, lookup
from gpustream.formats.prometheus import counters, series
from gpustream.formats.prometheus.dcgm import Dcgm, Style
from gpustream.formats.prometheus.dialect import ScrapeInput
from gpustream.formats.prometheus.tally import Tally
from gpustream.formats.prometheus.text import Page
from gpustream.records import Record
from tests.support.agent import gpustream
from tests.support.records import sample, tags
from tests.support.scraping import Endpoint, series_of

# The stand-in's raw answers as dcgm-exporter prints them.
SERVED = {
    "POWER_USAGE": "612.437000",
    "POWER_MGMT_LIMIT_MAX": "710.000000",
    "SM_CLOCK": "1980",
    "MAX_SM_CLOCK": "2001",
    "MEM_CLOCK": "2619",
    "MAX_MEM_CLOCK": "2002",
    "BAR1_TOTAL": "131072",
    "BAR1_USED": "3",
    "SHUTDOWN_TEMP": "95",
    "GPU_TEMP_LIMIT": "20",
    "COMPUTE_MODE": "2",
    "ECC_CURRENT": "1",
    "ECC_DBE_AGG_DEV": "1023",
    "BANKS_REMAP_ROWS_AVAIL_NONE": "1",
    "TOTAL_APP_CLOCKS_VIOLATION": "80250000000",
    "CLOCKS_EVENT_REASON_SW_POWER_CAP_NS": "74250000000",
    "C2C_MAX_BANDWIDTH": "44712",
    "NVLINK_REPLAY_ERROR_COUNT_L2": "12",
}
IN_BASE_UNITS = {
    "SM_CLOCK_HERTZ": "1980000000",
    "FB_USED_BYTES": "10737418240",
    "GPU_ENERGY_JOULES_TOTAL": "1234.500000",
    "GPU_UTIL_RATIO": "0.930000",
    "GPU_UTIL": "93",
    "MEMORY_UTIL_RATIO": "0.410000",
}


def counters_file(folder, names, more=""):
    rows = "".join(f"DCGM_FI_DEV_{name}, gauge, x\n" for name in names)
    (path := folder / "counters.csv").write_text(rows + more)
    return path


def planned(*flags, **variables):
    done = gpustream("dcgm-exporter", *flags, "--print-pipeline", env=os.environ | variables)
    assert done.returncode == 0, done.stderr
    return yaml.safe_load(done.stdout), done.stderr


@pytest.mark.parametrize("expected", [SERVED, IN_BASE_UNITS], ids=["classic", "4.7"])
def test_plain_fields_are_served_with_no_host_engine(expected, nvml, start, tmp_path):
    nvml.gpus[0].apply({"field 161 2": (0, 12), "field 83": (0, 1_234_500)})
    labels = "DCGM_FI_DEV_MINOR_NUMBER, label,\nDCGM_FI_CUDA_DRIVER_VERSION, label,\n"
    path, end = counters_file(tmp_path, expected, labels), Endpoint()
    agent = start(command=["dcgm-exporter", "-a", end.address, "-f", path, "-d", "g:0"])
    text = agent.wait_for(lambda: len(series_of(text := end.text())) >= len(expected) and text)
    lines = [line for line in text.splitlines() if line.startswith("DCGM_FI_DEV_")]
    assert {line[12 : line.index("{")]: line.split()[-1] for line in lines} == expected
    ending = 'DCGM_FI_CUDA_DRIVER_VERSION="12080",DCGM_FI_DEV_MINOR_NUMBER="2"}'
    assert all(ending in line for line in lines)
    assert "not served" not in agent.log


def test_with_a_host_engine_those_fields_are_still_its_own(tmp_path):
    path = counters_file(tmp_path, ["BAR1_USED", "NVLINK_REPLAY_ERROR_COUNT_L2", "FB_USED_BYTES"])
    pipeline, warnings = planned("-f", path, "-r", "localhost:5555")
    passed_through = ["dcgm_fi_dev_bar1_used", "dcgm_fi_dev_nvlink_replay_error_count_l2"]
    assert (pipeline["sources"][0]["fields"], warnings) == (
        [*passed_through, "memory_used_bytes"],
        "",
    )
    values = dict(zip(passed_through, (3, 12), strict=True))
    found = rendered(path.read_text(), [sample(0, memory_used_bytes=5, **values)])
    assert [points[0][1] for points in found.values()] == [3, 12, 5]


@pytest.mark.parametrize(
    "name",
    [
        "DCGM_FI_DEV_MAX_SM_CLOCK",
        "DCGM_FI_DEV_POWER_MGMT_LIMIT_MAX",
        "DCGM_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_L0",
        "DCGM_FI_DEV_NVLINK_TX_BANDWIDTH_L0",
        "DCGM_FI_DEV_NVLINK_RX_BANDWIDTH_TOTAL",
        "DCGM_FI_DEV_VGPU_UUID",
        "DCGM_FI_DEV_CPU_TEMP_CELSIUS",
        "DCGM_FI_DEV_GPU_UTIL_SAMPLES",
        "DCGM_FI_PROF_NVLINK_L0_TX_BYTES",
        "DCGM_FI_PROF_NVDEC0_ACTIVE",
    ],
)
def test_a_real_name_is_never_taken_for_a_slip(name):
    assert "did you mean" not in lookup.suggestion(name)


def test_a_slip_is_told_from_a_name_that_needs_a_host_engine(tmp_path):
    path = counters_file(tmp_path, ["GPU_TEMP", "POWER_USGAE", "FBUSED", "CPU_TEMP_CELSIUS"])
    assert [line.partition("not served: ")[2] for line in planned("-f", path)[1].splitlines()] == [
        "did you mean DCGM_FI_DEV_POWER_USAGE?",
        "did you mean DCGM_FI_DEV_FB_USED?",
        "it takes a host engine, with -r",
    ]


def test_no_name_is_both_an_alias_and_an_equivalent():
    ids = {alias.id for name in equivalents.names() for alias in equivalents.find(name)[1:]}
    assert [name for name in (*equivalents.names(), *ids) if lookup.find(name)] == []


def test_the_gpu_operators_settings_start_it_with_warnings():
    variables = {
        "DCGM_EXPORTER_LISTEN": ":9400",
        "DCGM_EXPORTER_KUBERNETES": "true",
        "DCGM_EXPORTER_COLLECTORS": "/etc/dcgm-exporter/dcp-metrics-included.csv",
    }
    of_pods = {
        "DCGM_EXPORTER_KUBERNETES_POD_LABEL_ALLOWLIST_REGEX": "^app$, team",
        "DCGM_EXPORTER_KUBERNETES_ENABLE_POD_LABELS": "true",
        "DCGM_EXPORTER_KUBERNETES_ENABLE_POD_UID": "true",
        "KUBERNETES_ENABLE_DRA": "true",
    }
    flags = ["--dump-enabled", "--dump-retention=1", "--web-read-timeout", "10s"]
    flags += ["--nvidia-resource-names", "a.com/x", "--nvidia-resource-names", "a.com/y"]
    pipeline, warnings = planned(*flags, **variables, **of_pods)
    assert "DCGM_FI_PROF_DRAM_ACTIVE" in pipeline["sources"][0]["fields"]
    assert pipeline["sources"][-1]["resources"] == ["a.com/x", "a.com/y"]
    wanted = {"pod_labels": ["^app$", "team"], "pod_details": True, "dra": True}
    assert pipeline["sources"][-1].items() >= wanted.items()
    assert pipeline["sinks"][0]["dcgm"]["pod_uid"] is True
    assert warnings.count("is ignored") == 3


@pytest.mark.parametrize(
    ("names", "given", "least"),
    [(["GPU_TEMP"], "3", 10), (["GPU_TEMP"], "0", 10), (None, "100", 200)],
)
def test_an_interval_that_is_too_short_is_raised(names, given, least, tmp_path):
    flags = ["-f", counters_file(tmp_path, names)] if names else []
    pipeline, warnings = planned(*flags, DCGM_EXPORTER_INTERVAL=given)
    assert pipeline["sources"][0]["interval"] == f"{least}ms"
    assert f"-c {given} is raised to {least}" in warnings


def test_a_config_file_gives_what_no_flag_does(tmp_path):
    fields = [{"name": "DCGM_FI_DEV_GPU_TEMP", "prometheusType": "gauge", "help": "Heat, in C."}]
    collection = {"interval": "1m30s", "watchGroups": [{"name": "fast"}]}
    settings = {"version": 1, "metrics": {"fields": fields}, "collection": collection}
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
    pipeline, warnings = planned(DCGM_EXPORTER_CONFIG_FILE=str(path))
    source = pipeline["sources"][0]
    assert (source["fields"], source["interval"]) == (["DCGM_FI_DEV_GPU_TEMP"], "90s")
    assert "collection.watchGroups is ignored" in warnings
    assert counters.read(path).rows[0].about == "Heat, in C."

    settings["metrics"] = {"file": str(counters_file(tmp_path, ["FB_USED"]))}
    path.write_text(yaml.safe_dump(settings))
    source = planned("--config-file", path, "-c", "5000")[0]["sources"][0]
    assert (source["fields"], source["interval"]) == (["DCGM_FI_DEV_FB_USED"], "5s")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("version: 2\n", "only `version: 1`"),
        ("version: 1\ncollection: {interval: soon}\n", "expected a duration"),
        ("version: 1\nmetrics:\n  fields: [3]\n", "each with a name and a prometheusType"),
        ("version: [1\n", "not valid YAML"),
    ],
)
def test_a_bad_config_file_is_refused_with_its_cause(text, said, tmp_path):
    (path := tmp_path / "config.yaml").write_text(text)
    done = gpustream("dcgm-exporter", "--config-file", path, "--print-pipeline")
    assert (done.returncode, said in done.stderr) == (2, True)


def rendered(text, records):
    """Return the series that are served after these records. The last is the GPU's sample."""
    dialect = Dcgm(counters.parse(text).rows, Style("Hostname", False, False, "f", {}))
    page, tally = Page(), Tally()
    for record in records:
        if record.kind == "event":
            tally.add(record)
        dialect.observe(record, tally, 0.0)
    dialect.write(page, ScrapeInput(records[-1:], [], [], tally, 0.0))
    return series_of(page.encode().decode())


def test_the_totals_count_each_xid_and_each_onset_of_a_clock_event():
    text = f"{counters.XID_TOTAL}, counter, x\n{counters.CLOCK_EVENTS_TOTAL}, counter, x\n"
    xids = [Record("event", 0, tags(event="xid", code="13"), {"count": n}) for n in (3, 1)]
    polls = [sample(t, clock_event_reasons=mask) for t, mask in enumerate((1, 4, 4, 0, 4))]
    found = rendered(text, xids + polls).values()
    assert [(k.get("xid") or k["clock_event"], n) for points in found for k, n in points] == [
        ("13", 4),
        ("gpu_idle", 0),
        ("power_cap", 2),
    ]


def test_a_metric_of_a_newer_exporter_does_not_stop_the_others():
    rows, skipped = counters.parse("DCGM_FI_DEV_GPU_TEMP, gauge, x\nDCGM_EXP_NEW, gauge, x\n")
    assert (len(rows), skipped) == (1, ("DCGM_EXP_NEW is not served: gpustream does not know it",))


@pytest.mark.parametrize(
    ("name", "text", "field", "value"),
    [
        ("DCGM_FI_DEV_FB_USED_BYTES", "4096", "memory_used_bytes", 4096),
        ("DCGM_FI_DEV_SM_CLOCK_HERTZ", "1980000000", "sm_clock_mhz", 1980),
        ("DCGM_FI_DEV_GPU_UTIL_RATIO", "0.87", "gpu_util_percent", 87),
        ("DCGM_FI_DEV_GPU_UTIL_RATIO", "87", "gpu_util_percent", 87),
    ],
)
def test_the_history_of_dcgm_exporter_4_9_comes_back_in_gpustreams_units(name, text, field, value):
    labels = {"__name__": name, "gpu": "0", "DCGM_FI_SYSTEM_DRIVER_VERSION": "590.44"}
    meaning = series.meaning(labels)
    assert (meaning.field, meaning.value(text)) == (field, value)
    assert name.lower() in series.name_pattern((field,)).lower()


@pytest.fixture
def configmaps(tmp_path, monkeypatch):
    """Run an API server that serves the ConfigMaps which the test writes into a folder."""
    (folder := tmp_path / "api/v1/namespaces/gpu/configmaps").mkdir(parents=True)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        cluster = {"server": f"http://127.0.0.1:{server.server_port}"}
        kubeconfig = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "k"}}],
            "clusters": [{"name": "k", "cluster": cluster}],
        }
        (tmp_path / "kubeconfig").write_text(yaml.safe_dump(kubeconfig))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
        yield folder
        server.shutdown()


def test_the_counters_of_a_configmap_are_served_in_place_of_the_files(configmaps, start, tmp_path):
    metrics = "# Clocks\n\nDCGM_FI_DEV_SM_CLOCK, gauge, In ${MHz}, whole.\n"
    (configmaps / "metrics").write_text(json.dumps({"data": {"metrics": metrics}}))
    end, other = Endpoint(), counters_file(tmp_path, ["GPU_TEMP"])
    flags = ["--source", "simulated", "-a", end.address, "-f", other, "-m", "gpu:metrics"]
    text = start(command=["dcgm-exporter", *flags]).wait_for(end.text)
    assert list(series_of(text)) == ["DCGM_FI_DEV_SM_CLOCK"]
    assert "In ${MHz}, whole." in text


@pytest.mark.parametrize(
    ("name", "said"),
    [("gpu:absent", "HTTP 404"), ("gpu:bare", "the key `metrics`"), ("bare", "NAMESPACE:NAME")],
)
def test_a_configmap_that_cannot_be_read_is_an_error(name, said, configmaps):
    (configmaps / "bare").write_text("{}")
    done = gpustream("dcgm-exporter", "-m", name, "--print-pipeline")
    assert (done.returncode, done.stdout) == (1, "")
    assert f"-m {name}: " in done.stderr
    assert said in done.stderr


def test_asking_for_instances_is_an_error_unless_there_is_one(nvml, start, tmp_path):
    end = Endpoint()
    command = ["dcgm-exporter", "-a", end.address, "-d", "i"]
    command += ["-f", counters_file(tmp_path, ["GPU_TEMP"])]
    done = gpustream(*command)
    assert (done.returncode, "no GPU here has any" in done.stderr) == (1, True)
    nvml.gpus[2].with_mig().add_instance(0, 2, "3g.40gb", 40)
    agent = start(command=command)
    [(labels, _)] = agent.wait_for(
        lambda: end.health() == 200 and end.series("DCGM_FI_DEV_GPU_TEMP")
    )
    assert (labels["gpu"], labels["GPU_I_ID"]) == ("2", "2")
