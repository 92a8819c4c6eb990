"""The parsers, on text in the shapes that the real tools print. The values are made up."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpustream.doctor import amd_smi, nvidia_smi
from gpustream.doctor.tool import Bits
from gpustream.fields.catalog import CATALOG

_UUID = "GPU-5b4e0000-1111-2222-3333-000000000000"


def of_the_gpu(gpu):
    return {name: value for (part, name), value in gpu.values.items() if not part}


def from_csv(cells):
    cells = {"uuid": _UUID} | cells
    (gpu,) = nvidia_smi.parse_csv(list(cells), ", ".join(cells.values()) + "\n")
    return gpu


def test_only_the_names_that_this_nvidia_smi_knows_are_asked_for():
    text = (
        '"uuid" or "gpu_uuid"\nIt is like "serial".\n\n'
        '"clocks_throttle_reasons.active"\nBitmask.\n\n"power.draw"\nWatts.\n'
    )
    names = ["uuid", "power.draw", "clocks_throttle_reasons.active"]
    assert nvidia_smi.known_columns(text) == names


def test_a_row_of_nvidia_smi_is_read_in_gpustreams_units():
    cells = {
        "pci.bus_id": "00000000:8A:00.0",
        "pci.device_id": "0x233510DE",
        "memory.used": "3 MiB",
        "power.draw": "77.71 W",
        "pstate": "P8",
        "clocks_event_reasons.active": "0x0000000000000044",
        "clocks_event_reasons_counters.sw_power_cap": "2000000 us",
        "retired_pages.single_bit_ecc.count": "1",
        "retired_pages.double_bit.count": "2",
        "gpu_recovery_action": "Drain and Reset",
        "fabric.state": "Completed",
        "fabric.status": "Timeout",
        "ecc.mode.current": "Disabled",
    }
    assert of_the_gpu(from_csv(cells)) == {
        "ecc_enabled": 0,
        "device_uuid": _UUID,
        "pci_address": "0000:8a:00.0",
        "pci_device_id": 0x2335,
        "memory_used_bytes": 3 << 20,
        "power_watts": 77.71,
        "performance_state": 8,
        "clock_event_reasons": 0x44,
        "power_throttle_seconds": 2.0,
        "retired_pages_correctable": 1,
        "retired_pages_uncorrectable": 2,
        "retired_pages": 3,
        "recovery_action": 4,
        "fabric_state": 4,
    }


@pytest.mark.parametrize(
    "missing",
    [
        *("N/A", "[N/A]", "[Not Supported]", "[Unknown Error]", "[Insufficient Permissions]"),
        *("[GPU requires reset]", "[Requested functionality has been deprecated]", ""),
    ],
)
def test_each_spelling_of_missing_is_no_value(missing):
    cells = dict.fromkeys(nvidia_smi.COLUMNS.keys() - {"uuid"}, missing)
    assert of_the_gpu(from_csv(cells)) == {"device_uuid": _UUID}


def test_a_warning_among_the_rows_is_passed_over_but_other_output_is_an_error():
    text = f"WARNING: infoROM is corrupted at gpu 0000:1A:00.0\n{_UUID}, 41\n"
    assert len(nvidia_smi.parse_csv(["uuid", "temperature.gpu"], text)) == 1
    with pytest.raises(ValueError, match="No devices were found"):
        nvidia_smi.parse_csv(["uuid", "temperature.gpu"], "No devices were found\n")
    with pytest.raises(ValueError, match="unit"):
        from_csv({"memory.used": "3 GiB"})


def test_the_xml_gives_mig_instances_and_fabric_health_whatever_a_process_is_called():
    instance = (
        "<mig_device><gpu_instance_id>3</gpu_instance_id><compute_instance_id>{}"
        "</compute_instance_id><fb_memory_usage><total>2 MiB</total></fb_memory_usage></mig_device>"
    )
    (gpu,) = nvidia_smi.parse_xml(
        '<?xml version="1.0" ?>\n<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v13.dtd">\n'
        f'<nvidia_smi_log><gpu id="00000000:01:00.0"><uuid>{_UUID}</uuid>'
        f"<mig_devices>{instance.format(0)}{instance.format(1)}</mig_devices>"
        "<remapped_rows>N/A</remapped_rows><pci><replay_counter>7</replay_counter></pci>"
        "<fabric><state>In Progress</state><health><bandwidth>Degraded</bandwidth>"
        "<route_unhealthy>False</route_unhealthy></health></fabric>"
        "<processes><process_name>a<b&\x01</process_name></processes></gpu></nvidia_smi_log>"
    )
    assert (gpu.uuid, gpu.pci) == (_UUID, "0000:01:00.0")
    assert gpu.values == {
        (None, "pcie_replays"): 7,
        (None, "fabric_state"): 2,
        (None, "fabric_health_mask"): Bits(0x21, 0x33),
        ("MIG 3.0", "memory_total_bytes"): 2 << 20,
    }


def test_links_are_read_one_by_one_and_summed():
    first, second = nvidia_smi.parse_links(
        f"GPU 0: NVIDIA H200 (UUID: {_UUID})\n\t Link 0: 26.562 GB/s\n\t Link 1: <inactive>\n"
        "\t Link 0: Replay Errors: 4\n\n\t Link 2: Replay Errors: 5\n"
        "\t Link 3: Replay Errors: N/A\n"
        "\t Link 0: Data Tx: 2 KiB\n\t Link 0: FEC Errors - 0: 81\n\t Link 0: Symbol BER: 15e-255\n"
        "GPU 1: NVIDIA L40S (UUID: GPU-1)\nDevice does not have or support Nvlink\n"
    )
    assert (second.values, first.uncertain) == ({}, (("link 1", "link_active"),))
    assert first.values == {
        ("link 0", "link_active"): 1,
        ("link 1", "link_active"): 0,
        ("link 0", "link_replay_errors"): 4,
        ("link 2", "link_replay_errors"): 5,
        (None, "nvlink_replay_errors"): 9,
        (None, "interconnect_links_up"): 1,
        ("link 0", "link_tx_bytes"): 2048,
        (None, "interconnect_tx_bytes"): 2048,
    }


def test_links_that_are_all_inactive_may_be_those_of_a_board_without_any():
    head = f"GPU 0: NVIDIA B200 (UUID: {_UUID})\n"
    text = "NVML: Unable to retrieve Nvlink information as all links are inActive\n"
    (gpu,) = nvidia_smi.parse_links(head + text)
    assert gpu.values == dict.fromkeys(gpu.uncertain, 0) == {(None, "interconnect_links_up"): 0}
    (gpu,) = nvidia_smi.parse_links(head + "\t Link 0: 50 GB/s\n\t Link 1: <sleep>\n")
    assert gpu.values == {("link 0", "link_active"): 1}


def test_every_field_that_a_parser_names_is_in_the_catalog():
    tables = (nvidia_smi.COLUMNS, nvidia_smi.ELEMENTS, nvidia_smi.MIG_ELEMENTS)
    names = {name for table in tables for name, _ in table.values()}
    names |= {name for pair in nvidia_smi.LINK_COUNTERS.values() for name in pair if name}
    names |= {*amd_smi.metric_values({}), *amd_smi.static_values({})}
    assert names <= CATALOG.keys()


@pytest.mark.parametrize("wrap", [lambda row: [row], lambda row: {"gpu_data": [row]}, dict])
def test_amd_smis_json_is_found_in_each_versions_wrapping(wrap):
    text = "WARNING: User is missing the following required groups: render\n"
    assert amd_smi.rows_of(text + json.dumps(wrap({"gpu": 0}), indent=4)) == [{"gpu": 0}]


def test_an_error_that_amd_smi_prints_as_json_is_an_error():
    with pytest.raises(ValueError, match="not supported"):
        amd_smi.rows_of('{"error": "Parameter is not supported on the system.", "code": -8}')


def _given(values):
    return {name: value for name, value in values.items() if value is not None}


def test_amd_smis_metrics_leave_out_what_the_board_lacks():
    row = {
        "usage": "N/A",
        "power": {"socket_power": {"value": 0, "unit": "W"}},
        "temperature": {"edge": "N/A", "hotspot": {"value": 71, "unit": "C"}, "mem": "58 °C"},
        "pcie": {"width": 8, "speed": {"value": 2.5, "unit": "GT/s"}, "replay_count": "N/A"},
        "energy": {"total_energy_consumption": {"value": 0.0, "unit": "J"}},
        "ecc": {"total_correctable_count": 0, "total_uncorrectable_count": 0},
        "ecc_blocks": "N/A",
    }
    common = {
        "temperature_celsius": 71,
        "memory_temperature_celsius": 58,
        "pcie_link_width": 8,
        "pcie_link_generation": 1,
    }
    assert _given(amd_smi.metric_values(row)) == common
    row["ecc_blocks"] = {"XGMI_WAFL": {"correctable_count": 0}, "NEW": {"correctable_count": 0}}
    counts = {"xgmi_correctable_errors": 0, "ecc_correctable_errors": 0}
    assert _given(amd_smi.metric_values(row)) == common | counts


@pytest.mark.parametrize(
    "row",
    [
        {"limit": {"socket_power": {"value": 750, "unit": "W"}}, "vbios": {"version": "022"}},
        {
            "limit": {"ppt0": {"socket_power_limit": {"value": 750, "unit": "W"}}},
            "ifwi": {"version": "022"},
            "asic": {"oam_id": 65535, "asic_serial": "0x0000000000000000"},
        },
    ],
)
def test_amd_smis_facts_are_found_under_their_old_and_new_keys(row):
    limits = dict.fromkeys(("power_limit_watts", "power_limit_requested_watts"), 750)
    assert _given(amd_smi.static_values(row)) == limits | {"vbios_version": "022"}


def test_amd_smis_bad_pages_are_counted_in_each_shape():
    row = {"retired": {"page_size": 1}, "pending": [{}, {}], "un_res": "No bad pages found."}
    counts = {"retired_pages": 3, "pending_pages": 2, "page_retirement_pending": 1}
    assert amd_smi.bad_page_values(row) == counts
    assert amd_smi.bad_page_values(dict.fromkeys(row, "N/A")) == {}


def test_amd_smis_link_states_leave_out_the_ports_that_are_not_in_use():
    _, row = amd_smi.rows_of('[{"gpu": 0}]\n[{"gpu": 0, "link_status": ["X", "U", "D"]}]')
    assert amd_smi.link_states(row) == {1: 1, 2: 0}
    assert amd_smi.link_states({"link_status": "N/A"}) == amd_smi.link_counts(row) == {}
    counts = {"interconnect_links_up": 5, "interconnect_links_down": 2}
    assert amd_smi.link_counts({"link_status": list("UUUUUDDX")}) == counts


_KEYS = ("usage", "gfx_activity", "value", "unit", "ecc_blocks", "UMC", "asic", "device_id", "pcie")
_JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_KEYS), inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(max_examples=40)
@given(st.dictionaries(st.sampled_from(_KEYS), _JSON, max_size=3), st.text())
def test_strange_output_gives_known_fields_or_a_value_error(row, text):
    for values_of in (amd_smi.metric_values, amd_smi.static_values, amd_smi.bad_page_values):
        with contextlib.suppress(ValueError):
            assert _given(values_of(row)).keys() <= CATALOG.keys()
    with contextlib.suppress(ValueError):
        assert of_the_gpu(from_csv(dict.fromkeys(nvidia_smi.COLUMNS, text))).keys() <= {*CATALOG}
