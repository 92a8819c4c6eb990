"""Runs the pipeline that the flags of a drop-in or of the server amount to, or prints it."""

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
    """This holds the pipeline that a drop-in's flags amount to, and warnings about those flags."""

    document: dict[str, Any]
    warnings: list[str]
    flags: dict[str, str]
    """This maps keys of the pipeline to the flags that set them, for use in error messages."""
    keeps_state: bool = False


class WithVariables:
    """This marks text whose `${...}` the pipeline is to expand. In other text that is escaped."""

    def __init__(self, text: str) -> None:
        self.text = text


def shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--source`, `--print-pipeline` and the flags of `run` to a drop-in."""
    command = click.option(
        "--print-pipeline",
        is_flag=True,
        help="Print the equivalent pipeline file, and exit.",
    )(run_options(command))
    return click.option(
        "--source",
        type=DRIVER,
        default="auto",
        show_default=True,
        help="The driver through which to read the GPUs.",
    )(command)


def launch(
    make_plan: Callable[[], Plan], flags: dict[str, Any], followed: Path | None = None
) -> None:
    """Run the plan, or print it for `--print-pipeline`. Exit with 2 if it is invalid.

    `followed` is a file that the plan is made from. When that changes, the plan is made again and
    the pipeline is reloaded.
    """
    hang_ups = HangUps(can_reload=bool(followed))

    def load() -> "PipelineConfig":
        try:
            plan = make_plan()
            pipeline = _load_plan(plan, make_plan, followed)
        except GpustreamError as error:
            fail(f"gpustream: {error}", 2)
        for warning in plan.warnings:
            note(f"warning: {warning}")
        if flags["print_pipeline"]:
            click.echo(_as_yaml(plan), nl=False)
        return pipeline

    if flags["print_pipeline"]:
        load()
        return
    from gpustream.cli import lifecycle

    lifecycle.run(load, Running(*(flags[name] for name in Running._fields)), hang_ups)


def _load_plan(
    plan: Plan, make_plan: Callable[[], Plan], followed: Path | None
) -> "PipelineConfig":
    """Check the plan as a pipeline file would be checked, and return its pipeline."""
    from dataclasses import replace

    from gpustream.config import loader
    from gpustream.config.errors import BadPipeline
    from gpustream.config.model import PipelineFile

    try:
        pipeline = loader.parse(_as_yaml(plan).encode(), Path(plan.document["name"]))
    except BadPipeline as error:
        # The error's lines and keys refer to a file that the user never saw, so name flags instead.
        fatal = (problem.message for problem in error.problems if problem.fatal)
        raise GpustreamError(
            "; ".join(_with_flag_name(message, plan.flags) for message in fatal)
        ) from None

    def load_again() -> "PipelineConfig":
        return _load_plan(make_plan(), make_plan, followed)

    file = PipelineFile(followed, load_again, is_followed=True) if followed else None
    state_dir = pipeline.state_dir if plan.keeps_state else None
    return replace(pipeline, warnings=plan.warnings, state_dir=state_dir, file=file)


def _with_flag_name(message: str, flags: dict[str, str]) -> str:
    """Replace the pipeline key that begins an error message with the flag that sets it."""
    key, colon, rest = re.sub(r"^\S*\.", "", message).partition(":")
    return flags.get(key, key) + colon + rest.removesuffix("; give them a watch of their own")


def _as_yaml(plan: Plan) -> str:
    import yaml

    return yaml.safe_dump(_as_yaml_data(plan.document), sort_keys=False, default_flow_style=None)


def _as_yaml_data(value: Any) -> Any:
    """Return the value ready for YAML: without keys that are None, and with `${` escaped."""
    if isinstance(value, dict):
        return {key: _as_yaml_data(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return list(map(_as_yaml_data, value))
    if isinstance(value, WithVariables):
        return value.text
    if isinstance(value, Path):
        value = str(value.absolute())
    return value.replace("${", "$${") if isinstance(value, str) else value
