import pytest

from gpustream.drivers.amdsmi.driver import AmdSmi
from gpustream.drivers.nvml.driver import Nvml
from gpustream.errors import UnknownName
from gpustream.fields import lookup
from gpustream.fields.catalog import CATALOG, FIELDS, SETS
from gpustream.fields.internal import CYCLE_FIELDS, INTERNAL_FIELDS
from gpustream.records import BUILT_IN_TAGS, VALUE_TYPES


def test_the_catalog_and_the_drivers_tables_agree():
    assert {"up", *Nvml.fields, *AmdSmi.fields, *SETS["switches"]} == CATALOG.keys()


def test_no_name_has_two_meanings():
    assert CATALOG.keys().isdisjoint(INTERNAL_FIELDS | CYCLE_FIELDS)


def test_every_name_selects_one_field():
    names = [name.lower() for name in lookup.names()]
    ids = [(alias.program, alias.id) for field in FIELDS for alias in field.aliases]
    assert len(names) == len(set(names))
    assert len(ids) == len(set(ids))


@pytest.mark.parametrize("field", FIELDS, ids=list(CATALOG))
def test_the_unit_in_the_name_fixes_the_type(field):
    assert not field.name.endswith(("_rate", "_derivative", "_min", "_max"))
    units = ("_percent", "_watts", "_joules", "_celsius", "_seconds", "_per_second")
    assert (field.type is float) == field.name.endswith(units)
    assert field.type is not str or field.nature == "fact"
    assert field.name not in BUILT_IN_TAGS, "InfluxDB 3 would refuse it"
    assert VALUE_TYPES.get(field.name, field.type) is field.type
    # By this the driver process tells them, which has no catalog.
    assert field.name.startswith(("link_", "process_")) == (field.set in ("links", "processes"))


@pytest.mark.parametrize(
    "name",
    ["Power_Watts", "DCGM_FI_DEV_POWER_USAGE", "dcgm_fi_dev_board_power_watts", 155, "155"],
)
def test_foreign_names(name):
    assert lookup.expand([name, "rdc_fi_power_usage"]) == ("power_watts",)


def test_names_may_be_joined_by_commas():
    assert lookup.expand(["up, 155"]) == ("up", "power_watts")


def test_derived_fields_have_types_too():
    names = ("pcie_replays_rate", "sm_clock_mhz_max", "sm_clock_mhz_derivative_min", "odd_rate")
    assert [lookup.value_type(name) for name in names] == [float, int, float, None]


def test_links_and_processes_are_in_no_wider_set():
    assert set(SETS["profiling"]) < set(SETS["all"])
    assert set(SETS["profiling"]).isdisjoint(SETS["default"])
    assert CATALOG.keys() - SETS["all"] == {"up", *SETS["links"], *SETS["processes"]}


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("RDC_FI_PROF_ACTIVE_WAVES", "needs rocprofiler"),
        ("RDC_HEALTH_XGMI_ERROR", "clears it"),
        ("450", "never gives it a value"),
        ("DCGM_FI_DEV_VIDEO_CLOCK", "a `dcgm` source can watch"),
    ],
)
def test_a_field_that_is_left_out_says_why(name, why):
    with pytest.raises(UnknownName, match=why):
        lookup.expand([name])


def test_a_field_that_is_an_event_here_may_stay_in_a_list():
    assert lookup.expand(["DCGM_FI_DEV_XID_ERRORS", 856, "RDC_EVNT_NOTIF_VMFAULT"]) == ("up",)
