"""What the control socket and the API on TCP both tell."""

from gpustream.pipeline import control
from gpustream.pipeline.runner import Runner


def alerts(runner: Runner) -> dict[str, object]:
    return {
        "alerts": runner.flow.alerts(),
        "blind": control.blind_spots(runner),
        "gpus": runner.engines.gpus() if runner.engines else [],
        "rules": control.rule_names(runner),
    }


def status(runner: Runner) -> dict[str, object]:
    return {"samples": runner.figures.samples()}
