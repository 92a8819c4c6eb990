"""What the control socket and the API on TCP both tell."""

from gpustream.node import now_us
from gpustream.runtime import operations
from gpustream.runtime.agent import Agent
from gpustream.transforms.jobs.transform import Jobs

_MOST_SHOWN = 2048


def alerts(runner: Agent) -> dict[str, object]:
    return {
        "alerts": runner.flow.alerts(),
        "suppressed": operations.suppressed(runner),
        "blind": operations.blind_spots(runner),
        "gpus": runner.engines.gpus() if runner.engines else [],
        "failing": [one.name for one in runner.flow.outlets.routes if one.is_failing()],
        "rules": operations.rule_names(runner),
    }


def status(runner: Agent) -> dict[str, object]:
    return {"samples": runner.figures.samples()}


def overview(runner: Agent) -> dict[str, object]:
    """All that `top` shows."""
    present = runner.flow.outlets.present()
    shown = [one for one in present.samples() if one.tags["entity"] not in ("link", "component")]
    shown.sort(key=lambda one: (one.tags["entity"] != "gpu", one.tags["host"]))
    jobs = present.jobs()
    for own in (one for one in runner.flow.transforms() if isinstance(one, Jobs)):
        jobs = own.running(now_us())  # which its last records can be a minute behind
    watched = (source.fields() for source in runner.pipeline.sources)
    return {
        "samples": shown[:_MOST_SHOWN],
        "left_out": sum(one.tags["entity"] == "gpu" for one in shown[_MOST_SHOWN:]),
        "alerts": runner.flow.alerts(),
        "jobs": jobs,
        "components": runner.figures.samples(),
        "blind": operations.blind_spots(runner),
        "watches_processes": any(own is None or "process_memory_bytes" in own for own in watched),
    }
