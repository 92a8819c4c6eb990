"""Tests the `derive` transform and its expressions."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustream.errors import GpustreamError
from gpustream.fields.arithmetic import compile_expression
from tests.support.agent import gpustream, write_pipeline
from tests.support.records import sample, transform


def test_a_field_is_added_only_where_it_can_be_computed():
    derive = transform(
        "{type: derive, fields: {share: power_watts / power_limit_watts, twice: 2 * share}}"
    )
    inputs = [{"power_watts": 350, "power_limit_watts": 700}, {"power_watts": 1.0}]
    inputs += [{"power_watts": 1.0, "power_limit_watts": limit} for limit in (0, "700", 1e-320)]
    output = derive.process([sample(0, **values) for values in inputs])
    assert [each.values for each in output] == [
        inputs[0] | {"share": 0.5, "twice": 1.0},
        *inputs[1:],
    ]
    assert type(output[0].values["twice"]) is float


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("__import__('os').system('true')", "is not allowed"),
        ("power_watts.real", "is not allowed"),
        ("power_watts ** 99", "is not allowed"),
        ("power_watts > 1", "is not allowed"),
        ("min(power_watts)", "is not allowed"),
        ("power_watts +", "not a complete expression"),
        ("1 + 2", "at least one field"),
        ("driver_version + 1", "holds text"),
        ("DCGM_FI_DEV_FB_USED / 2", "write memory_used_bytes"),
        ("-" * 200 + "up", "at most 100"),
        ("up + " * 300 + "up", "at most 1,000"),
    ],
)
def test_a_bad_expression_is_refused_with_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        compile_expression(text)


@pytest.mark.parametrize("fields", ["{power_watts: up}", "{host: up}", "{a: b, b: up}", "{a: a}"])
def test_a_name_that_is_taken_or_not_yet_made_is_refused(fields):
    with pytest.raises(GpustreamError):
        transform(f"{{type: derive, fields: {fields}}}")


def test_a_rule_can_use_the_new_field_and_a_misspelt_input_is_named(tmp_path):
    def run(expression):
        rule = {"name": "near_limit", "field": "share", "above": 0.4}
        path = write_pipeline(
            tmp_path,
            sources=[
                {"type": "simulated", "count": 1, "duration": "1s", "values": {"power_watts": 650}}
            ],
            transforms=[
                {"type": "derive", "fields": {"share": expression}},
                {"type": "threshold", "rules": [rule]},
            ],
            sinks=[{"type": "stdout", "records": ["alert"]}],
        )
        return gpustream("run", path)

    assert "near_limit" in run("power_watts / power_limit_watts").stdout
    assert "power_wats: unknown field; did you mean 'power_watts'" in run("power_wats / 2").stderr


TREES = st.recursive(
    st.sampled_from([("a", 3.0), ("b", -0.5), ("7", 7.0)]),
    lambda inner: st.tuples(inner, inner).flatmap(
        lambda pair: st.sampled_from(
            [
                (f"({pair[0][0]} + {pair[1][0]})", pair[0][1] + pair[1][1]),
                (f"({pair[0][0]} - {pair[1][0]})", pair[0][1] - pair[1][1]),
                (f"({pair[0][0]} * -{pair[1][0]})", pair[0][1] * -pair[1][1]),
                (f"max({pair[0][0]}, abs({pair[1][0]}))", max(pair[0][1], abs(pair[1][1]))),
            ]
        )
    ),
    max_leaves=12,
)


@given(TREES)
def test_arithmetic_is_right(tree):
    assert compile_expression(f"{tree[0]} / c").value({"a": 3, "b": -0.5, "c": 2}) == tree[1] / 2


@given(st.text(st.sampled_from("ab01e.+-*/(), '\\[minx\0"), max_size=20))
def test_any_text_is_refused_or_gives_a_finite_number(text):
    try:
        expression = compile_expression(text)
    except ValueError:
        return
    assert math.isfinite(expression.value({"a": 1e308, "b": 0}) or 0)
