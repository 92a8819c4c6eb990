"""From a drop-in's plan to a running pipeline, or to the file that would be the same."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from gpustream.cli.hang_ups import HangUps
from gpustream.cli.usage import DRIVER, Running, fail, note, run_options
from gpustream.errors import GpustreamError

if TYPE_CHECKING:
    from gpustream.config.model import PipelineConfig


class Plan(NamedTuple):
    document: dict[str, Any]
    warnings: list[str]
    flags: dict[str, str]
    """What the user knows each key as."""


class Raw:
    """Text whose `${...}` is meant for the pipeline."""

    def __init__(self, text: str) -> None:
        self.text = text


def shared_options(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option(
        "--print-pipeline",
        is_flag=True,
        help="Print the pipeline file that does the same, and exit.",
    )(run_options(command))
    return click.option(
        "--source",
        type=DRIVER,
        default="auto",
        show_default=True,
        help="Where the GPUs are read.",
    )(command)


def launch(
    make_plan: Callable[[], Plan], flags: dict[str, Any], followed: Path | None = None
) -> None:
    """`followed` is a file that the plan is made from, and made again when it changes."""
    hang_ups = HangUps(can_reload=bool(followed))

    def first() -> "PipelineConfig":
        try:
            pipeline = _pipeline(plan := make_plan(), make_plan, followed)
        except GpustreamError as error:
            fail(f"gpustream: {error}", 2)
        for warning in plan.warnings:
            note(f"warning: {warning}")
        if flags["print_pipeline"]:
            click.echo(_as_yaml(plan), nl=False)
        return pipeline

    if flags["print_pipeline"]:
        first()
        return
    from gpustream.cli import lifecycle

    lifecycle.run(first, Running(*(flags[name] for name in Running._fields)), hang_ups)


def _pipeline(plan: Plan, make_plan: Callable[[], Plan], followed: Path | None) -> "PipelineConfig":
    from dataclasses import replace

    from gpustream.config import loader
    from gpustream.config.errors import BadPipeline
    from gpustream.config.model import PipelineFile

    try:
        pipeline = loader.parse(_as_yaml(plan).encode(), Path(plan.document["name"]))
    except BadPipeline as error:  # whose lines and keys are of a file that the user never saw
        fatal = (problem.message for problem in error.problems if problem.fatal)
        raise GpustreamError("; ".join(_reworded(one, plan.flags) for one in fatal)) from None

    def again() -> "PipelineConfig":
        return _pipeline(make_plan(), make_plan, followed)

    file = PipelineFile(followed, again, is_followed=True) if followed else None
    return replace(pipeline, warnings=plan.warnings, state_dir=None, file=file)


def _reworded(message: str, flags: dict[str, str]) -> str:
    key, colon, rest = re.sub(r"^\S*\.", "", message).partition(":")
    return flags.get(key, key) + colon + rest.removesuffix("; give them a watch of their own")


def _as_yaml(plan: Plan) -> str:
    import yaml

    return yaml.safe_dump(_literal(plan.document), sort_keys=False, default_flow_style=None)


def _literal(value: Any) -> Any:
    """Without what is None, and with nothing that would pass for a variable."""
    if isinstance(value, dict):
        return {key: _literal(one) for key, one in value.items() if one is not None}
    if isinstance(value, list | tuple):
        return list(map(_literal, value))
    if isinstance(value, Raw):
        return value.text
    if isinstance(value, Path):
        value = str(value.absolute())
    return value.replace("${", "$${") if isinstance(value, str) else value
