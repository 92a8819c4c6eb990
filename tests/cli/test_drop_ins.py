"""`gpustream dcgm-exporter` and `gpustream rdc-prometheus`, run as their originals are."""

import ctypes
import os
import signal

import pytest
import trustme
import yaml

from tests.standins import nvml as codes
from tests.support.agent import Agent, gpustream
from tests.support.captures import capture
from tests.support.scraping import Endpoint, series_of, types_of

# The stand-in's raw answers in DCGM's units, as dcgm-exporter prints them.
H100 = {
    "DEV_SM_CLOCK": "1980",
    "DEV_MEM_CLOCK": "2619",
    "DEV_MEMORY_TEMP": "74",
    "DEV_GPU_TEMP": "67",
    "DEV_POWER_USAGE": "612.437000",
    "DEV_TOTAL_ENERGY_CONSUMPTION": "9876543210123",
    "DEV_PCIE_REPLAY_COUNTER": "9",
    "DEV_GPU_UTIL": "93",
    "DEV_MEM_COPY_UTIL": "41",
    "DEV_ENC_UTIL": "12",
    "DEV_DEC_UTIL": "34",
    "DEV_FB_FREE": "70807",
    "DEV_FB_USED": "10240",
    "DEV_FB_RESERVED": "512",
    "DEV_NVLINK_BANDWIDTH_TOTAL": "0",
    "DEV_UNCORRECTABLE_REMAPPED_ROWS": "4",
    "DEV_CORRECTABLE_REMAPPED_ROWS": "3",
    "DEV_ROW_REMAP_FAILURE": "0",
    "DEV_VGPU_LICENSE_STATUS": "1",
    "PROF_GR_ENGINE_ACTIVE": "0.015000",
    "PROF_PIPE_TENSOR_ACTIVE": "0.055000",
    "PROF_DRAM_ACTIVE": "0.105000",
    "PROF_PCIE_TX_BYTES": "21495808",
    "PROF_PCIE_RX_BYTES": "22544384",
}


@pytest.fixture
def end(monkeypatch):
    monkeypatch.setenv("NODE_NAME", "n1.lab")
    return Endpoint()


def exporter(start, end, *flags):
    return start(command=["dcgm-exporter", "-a", end.address, "-c", "200", *flags])


def plugin(start, end, *flags):
    place = ["--listen_address", "127.0.0.1", "--listen_port", end.port]
    return start(command=["rdc-prometheus", *place, "--rdc_update_freq", "0.2", *flags])


def once_it_has(agent, end, name):
    return agent.wait_for(lambda: name in (text := end.text()) and text)


def printed(*command, **variables):
    done = gpustream(*command, "--print-pipeline", env=os.environ | variables)
    assert done.returncode == 0, done.stderr
    return yaml.safe_load(done.stdout)


def test_the_default_counters_line_for_line(nvml, start, end):
    text = once_it_has(exporter(start, end), end, "DCGM_FI_PROF_DRAM_ACTIVE")
    labels = (
        f'{{gpu="0",UUID="{codes.uuid(0)}",pci_bus_id="00000000:1A:00.0",device="nvidia0",'
        'modelName="NVIDIA H100 80GB HBM3",Hostname="n1.lab",DCGM_FI_DRIVER_VERSION="570.1"}'
    )
    lines = {line for line in text.splitlines() if 'gpu="0"' in line}
    assert lines == {f"DCGM_FI_{name}{labels} {value}" for name, value in H100.items()}


@pytest.mark.captures
def test_types_labels_and_number_forms_are_those_of_a_real_scrape(nvml, start, end):
    real = capture("dcgm_exporter_l40s.prom").read_text()
    ours = once_it_has(exporter(start, end), end, "DRAM_ACTIVE")

    def shapes(text):
        points = {line.split("{")[0]: "." in line.split()[-1] for line in text.splitlines()}
        found = series_of(text).items()
        return {
            name: (types_of(text)[name], [*series[0][0]], points[name]) for name, series in found
        }

    assert len(shapes(real)) == 23
    assert shapes(real) == {name: shapes(ours)[name] for name in shapes(real)}


def test_amd_gpus_have_the_same_names_and_what_they_lack_is_named_once(amd, start, end):
    gpu = amd.add().mi300()
    agent = exporter(start, end)
    agent.wait_for(lambda: gpu.metrics.calls > 6)
    found = series_of(once_it_has(agent, end, "DCGM_FI_DEV_POWER_USAGE"))
    assert found["DCGM_FI_DEV_POWER_USAGE"][0][1] == 717
    labels, used = found["DCGM_FI_DEV_FB_USED"][0]
    assert (labels["device"], labels["DCGM_FI_DRIVER_VERSION"], used) == ("amd0", "6.12.12", 284)
    lacked = {f"DCGM_FI_{name}" for name in H100} - found.keys()
    assert "DCGM_FI_PROF_DRAM_ACTIVE" in lacked
    assert {agent.log.count(name) for name in lacked} == {1}


def test_mig_flags_and_the_xid_series(nvml, start, end, tmp_path):
    nvml.gpus[0].with_mig().add_instance(0, 2, "3g.40gb", 40)
    rows = ["dcgm_fb_used", "dcgm_xid_errors", "DCGM_EXP_XID_ERRORS_COUNT", "DCGM_EXP_P2P_STATUS"]
    text = (
        "".join(f"{row},\tgauge, Some, help\r\n" for row in rows) + "DCGM_FI_DEV_BRAND, label,\r\n"
    )
    (tmp_path / "c.csv").write_text(text, encoding="utf-8-sig")
    flags = ["-collectors", tmp_path / "c.csv", "-o", "-n=true", "--rbmn", "-x=60000", "-k=false"]
    agent = exporter(start, end, *flags)
    nvml.gpus[1].raise_event(codes.XID, 13, times=2)
    agent.wait_for(lambda: end.values("DCGM_EXP_XID_ERRORS_COUNT") == [0, 2, 0])
    assert end.series("dcgm_fb_used")[0] == (
        {"gpu": "0", "uuid": codes.uuid(0), "pci_bus_id": "00000000:1A:00.0", "device": "nvidia0"}
        | {"modelName": "NVIDIA-H100-80GB-HBM3", "GPU_I_PROFILE": "3g.40gb", "GPU_I_ID": "2"}
        | {"DCGM_FI_DEV_BRAND": "NVIDIA"},
        10240,
    )
    counted = end.series("DCGM_EXP_XID_ERRORS_COUNT")[1][0]
    assert (counted["xid"], counted["window_size_in_ms"]) == ("13", "60000")
    [before] = end.series("dcgm_xid_errors")
    nvml.gpus[1].every_call.code = codes.GPU_LOST
    agent.wait_for(lambda: len(end.series("dcgm_fb_used")) == 2)
    assert end.series("dcgm_xid_errors") == [before]
    assert (before[0]["err_code"], before[1]) == ("13", 13)
    assert agent.log.count("DCGM_EXP_P2P_STATUS is not served") == 1


def test_the_counters_file_is_read_again_when_it_changes(nvml, start, end, tmp_path):
    (path := tmp_path / "c.csv").write_text("DCGM_FI_DEV_GPU_TEMP, gauge, x\n")
    agent = exporter(start, end, "-f", path)
    once_it_has(agent, end, "GPU_TEMP")
    path.write_text("DCGM_FI_DEV_GPU_UTIL, gage, x\n")
    agent.process.send_signal(signal.SIGHUP)
    agent.wait_for_log("line 1: 'gage' is no Prometheus type")
    assert end.values("DCGM_FI_DEV_GPU_TEMP") == [67] * 3
    path.write_text("DCGM_FI_DEV_GPU_UTIL, gauge, x\n")
    assert "GPU_TEMP" not in once_it_has(agent, end, "GPU_UTIL")


def test_with_a_host_engine_it_serves_switches_and_any_field(host_engine, start, end, tmp_path):
    host_engine.values[1, 0][102] = 1545
    names = ("DCGM_FI_DEV_VIDEO_CLOCK", "DCGM_FI_DEV_NVSWITCH_TEMPERATURE_CURRENT")
    (path := tmp_path / "c.csv").write_text("".join(f"{name}, gauge, x\n" for name in names))
    agent = exporter(start, end, "-f", path, "-r", f"tcp://{host_engine.address}")
    agent.wait_for(lambda: end.values(names[0]) == [1545] and end.series(names[1]))
    assert end.series(names[1]) == [({"nvswitch": "4660", "Hostname": "n1.lab"}, 45)]


@pytest.mark.parametrize(
    ("command", "variables", "said"),
    [
        (["dcgm-exporter", "--fake-gpus"], {}, "does not implement --fake-gpus:"),
        (["dcgm-exporter"], {"DCGM_EXPORTER_SYSTEMD_SOCKET": "1"}, "set by DCGM_EXPORTER_SYSTEMD"),
        (["dcgm-exporter", "-frobnicate"], {}, "--frobnicate"),
        (["dcgm-exporter", "-d", "i:0"], {}, "DCGM's own ids"),
        (["dcgm-exporter", "-f", "absent.csv"], {}, "absent.csv: it cannot be read"),
        (["dcgm-exporter", "-d", "g:3-1,0"], {}, "expected f, g, i"),
        (["rdc-rest", "--token-file", "/dev/null"], {}, "/dev/null is empty"),
        (["rdc-prometheus", "--rdc_ip_port", "n2:50051"], {}, "cannot speak to an rdcd"),
        (["rdc-prometheus", "--rdc_fields", "RDC_FI_GPU_UTL"], {}, "did you mean RDC_FI_GPU_UTIL"),
        (["rdc-prometheus", "--rdc_update_freq", "often"], {}, "--rdc_update_freq"),
        (["rdc-rest", "--listen", "nowhere"], {}, "expected a port"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(command, variables, said):
    done = gpustream(*command, "--print-pipeline", env=os.environ | variables)
    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr


def test_they_keep_their_originals_addresses_and_paces():
    dcgm, plugin, rest = (printed(name) for name in ("dcgm-exporter", "rdc-prometheus", "rdc-rest"))
    assert (dcgm["sinks"][0]["listen"], dcgm["sources"][0]["interval"]) == (":9400", "30s")
    assert (plugin["sinks"][0]["listen"], plugin["sources"][0]["interval"]) == (":5000", "10s")
    assert rest["api"]["listen"] == ":50052"


def test_variables_count_and_flags_stand_above_them():
    variables = {"DCGM_EXPORTER_INTERVAL": "5000", "DCGM_EXPORTER_DEVICES_STR": "g:0,2-3"}
    variables |= {"DCGM_EXPORTER_LISTEN": ":1", "DCGM_EXPORTER_KUBERNETES": "false"}
    pipeline = printed(
        "dcgm-exporter", "-a", "[::1]:9500", "--hostname-label=hostname", **variables
    )
    source, sink = pipeline["sources"][0], pipeline["sinks"][0]
    assert (source["interval"], source["gpus"], sink["listen"]) == ("5s", [0, 2, 3], "[::1]:9500")
    assert sink["dcgm"]["hostname_label"] == "hostname"


def test_a_web_config_gives_tls_and_is_refused_if_it_asks_for_more(tmp_path):
    trustme.CA().issue_cert("n1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "${p}")
    (path := tmp_path / "web.yml").write_text("tls_server_config: {cert_file: '${p}'}\n")
    tls = printed("dcgm-exporter", "--web-config-file", path)["sinks"][0]["tls"]
    assert tls == {"cert": f"{tmp_path}/$${{p}}"}
    path.write_text(path.read_text() + "basic_auth_users: {alice: $2y$10$hash}\n")
    done = gpustream("dcgm-exporter", "--web-config-file", path, "--print-pipeline")
    assert (done.returncode, "basic_auth_users" in done.stderr, "hash" in done.stderr) == (2, 1, 0)


def test_the_printed_pipeline_serves_the_same(nvml, start, end, tmp_path):
    flags = ["-a", end.address, "-c", "200", "--source", "nvml"]
    agent = start(command=["dcgm-exporter", *flags])
    first = series_of(once_it_has(agent, end, "DRAM_ACTIVE"))
    assert agent.stop() == 0
    path = tmp_path / "printed.yaml"
    path.write_text(gpustream("dcgm-exporter", *flags, "--print-pipeline").stdout)
    assert gpustream("validate", path).stderr == ""
    agent = Agent(path)
    try:
        assert series_of(once_it_has(agent, end, "DRAM_ACTIVE")) == first
    finally:
        agent.stop()


def test_the_plugins_default_fields_and_what_needs_rocprofiler(amd, start, end):
    gpu = amd.add().mi300()
    agent = plugin(start, end, "--rdc_embedded", "--rdc_unauth")
    agent.wait_for(lambda: gpu.metrics.calls > 5)
    text = once_it_has(agent, end, "power_usage")
    assert {name: series for name, [series] in series_of(text).items()} == {
        name: ({"gpu_index": "0"}, value)
        for name, value in {
            "gpu_memory_usage": 297.795584,
            "gpu_memory_total": 206141.652992,
            "power_usage": 717,
            "gpu_clock": 2100,
            "gpu_util": 88,
            "gpu_temp": 71,
        }.items()
    }
    assert set(types_of(text).values()) == {"gauge"}
    for name in ("ACTIVE_CYCLES", "ACTIVE_WAVES", "OCCUPANCY_PERCENT"):
        assert agent.log.count(f"RDC_FI_PROF_{name}") == 1


def test_its_counters_stay_put_its_texts_are_info_and_nothing_lingers(amd, start, end, tmp_path):
    gpu = amd.add().mi300()
    names = "ECC_CORRECT_TOTAL ECC_UMC_CE MEMORY_TEMP MEM_CLOCK DEV_NAME UUID GPU_COUNT NONSENSE"
    names += " TARGET_GRAPHICS_VERSION XGMI_2_WRITE_KB GPU_MEMORY_MAX_BANDWIDTH PCIE_BANDWIDTH"
    lines = [*(f"RDC_FI_{name}" for name in names.split()), "RDC_EVNT_NOTIF_PRE_RESET # events"]
    (path := tmp_path / "fields").write_text("\r\n".join(lines), encoding="utf-16")
    agent = plugin(start, end, "--rdc_fields_file", path, "--enable_plugin_monitoring")
    gpu.raise_event(3)
    agent.wait_for(lambda: end.values("gpu_pre_reset_total") == [1])
    polls = gpu.metrics.calls
    agent.wait_for(lambda: gpu.metrics.calls > polls + 3)
    text = end.text()
    found = {name: (types_of(text)[name], series) for name, [series] in series_of(text).items()}
    assert found.pop("process_cpu_seconds_total")[0] == "counter"
    assert {
        name: (kind, labels.get("gpu_label"), value)
        for name, (kind, (labels, value)) in found.items()
        if "gpu_index" in labels
    } == {
        "ecc_correct_total": ("counter", None, 7),
        "ecc_umc_ce": ("counter", None, 2),
        "memory_temp": ("gauge", None, 58_000),
        "mem_clock": ("gauge", None, 1_300_000_000),
        "dev_name_info": ("gauge", "AMD Instinct MI300X", 1),
        "uuid_info": ("gauge", "0x000000000000A1CC", 1),
        "gpu_count_info": ("gauge", "1", 1),
        "gfx": ("gauge", None, 0x942),
        "xgmi_2_write": ("counter", None, 200),
        "gpu_mem_max_bandwidth": ("gauge", None, 5300),
        "pcie_bandwidth": ("gauge", None, 80),
        "gpu_pre_reset_total": ("counter", None, 1),
    }
    assert "'RDC_FI_NONSENSE' is not a field of RDC's" in agent.log
    gpu.ecc_blocks.answer(ctypes.c_uint64(0))
    agent.wait_for(lambda: not end.values("ecc_correct_total") and end.values("memory_temp"))


def test_its_indexes_can_name_partitions(amd, start, end):
    amd.partitioned_mi300("DPX", 2)
    amd.add().radeon()
    flags = ["--rdc_gpu_indexes", "1", "g0.1", "--rdc_fields", "RDC_FI_GPU_UTIL", "RDC_FI_GPU_TEMP"]
    once_it_has(plugin(start, end, *flags), end, "gpu_util")
    assert end.series("gpu_util") == [({"gpu_index": "g0.1"}, 10), ({"gpu_index": "1"}, 88)]


def test_an_index_names_the_same_gpu_with_both_vendors(amd, nvml, start, end):
    amd.add().mi300()
    for index, gpu in enumerate(nvml.gpus):
        gpu.sm_clock.value = 1000 + index
    agent = plugin(
        start, end, "--rdc_gpu_indexes", "0", "1", "3", "--rdc_fields", "RDC_FI_GPU_CLOCK"
    )
    agent.wait_for(lambda: sorted(end.values("gpu_clock")) == [1000, 1002, 2100])


def test_a_counters_file_with_nothing_but_a_typo_is_refused(tmp_path):
    (path := tmp_path / "c.csv").write_text("DCGM_FI_DEV_GPU_TMP, gauge, heat\n")
    done = gpustream("dcgm-exporter", "-f", path, "--print-pipeline")
    assert (done.returncode, "did you mean DCGM_FI_DEV_GPU_TEMP" in done.stderr) == (2, True)
