"""Tests which alerts make `GPUProblem` true. tests/system writes it to a real API server."""

import pytest

from gpustream.errors import GpustreamError
from gpustream.records import Record
from gpustream.sinks.kubernetes.condition import condition_for
from tests.support.records import alert, tags
from tests.support.sinks import built_sink

OF_THE_AGENT = Record("alert", 0, tags(entity="component", rule="drill", severity="critical"), {})


@pytest.mark.parametrize(
    ("alerts", "blind_spots", "expected"),
    [
        ([alert(0)], ["no samples"], ("True", "Hot")),
        ([alert(0, "warning")], [], ("False", "OnlyWarnings")),
        ([alert(0, "warning")], ["no samples"], ("Unknown", "CannotSeeGPUs")),
        ([alert(0, about_job=1), OF_THE_AGENT, alert(0, "info")], [], ("False", "NoFault")),
    ],
)
def test_only_a_critical_fault_of_the_node_makes_it_true(alerts, blind_spots, expected):
    assert condition_for(alerts, blind_spots, "critical")[:2] == expected


async def test_a_replay_cannot_write_it():
    with pytest.raises(GpustreamError, match="belongs in that node's live agent"):
        async with built_sink(type="kubernetes", conditions=True):
            pass
