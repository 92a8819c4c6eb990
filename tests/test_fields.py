import pytest

from gpustream.drivers import amdsmi, nvml
from gpustream.fields import lookup
from gpustream.fields.catalog import CATALOG, FIELDS, SETS


def test_the_catalog_and_the_drivers_tables_agree():
    assert {*nvml.TABLE, *amdsmi.TABLE} == set(SETS["all"])


def test_every_name_selects_one_field():
    names = [name.lower() for name in lookup.names()]
    ids = [(alias.program, alias.id) for field in FIELDS for alias in field.aliases]
    assert len(names) == len(set(names))
    assert len(ids) == len(set(ids))


@pytest.mark.parametrize("field", FIELDS, ids=list(CATALOG))
def test_the_unit_in_the_name_fixes_the_type(field):
    assert not field.name.endswith(("_rate", "_derivative", "_min", "_max"))
    is_float = field.name.endswith(("_percent", "_watts", "_joules", "_celsius", "_seconds"))
    assert field.type is (float if is_float else int)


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
