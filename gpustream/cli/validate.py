"""Prints the results of `gpustream validate`."""

import json
import sys
from pathlib import Path

import click

from gpustream.config import loader
from gpustream.config.errors import BadPipeline
from gpustream.config.model import PipelineConfig
from gpustream.runtime import state_owner
from gpustream.wording import counted, printable


def summarise(path: Path, pipeline: PipelineConfig) -> None:
    """Print that the pipeline is valid, and how many components it has."""
    transforms = len(pipeline.transforms) + sum(len(sink.transforms) for sink in pipeline.sinks)
    parts = (
        counted(len(pipeline.sources), "source"),
        counted(transforms, "transform"),
        counted(len(pipeline.sinks), "sink"),
    )
    click.echo(printable(f"{path} is valid: {', '.join(parts)}"))


def load_as_json(path: Path) -> PipelineConfig:
    """Load a pipeline, and print as JSON whether it is valid. Exit with 2 if it is not."""
    pipeline: PipelineConfig | None
    try:
        pipeline = loader.load(path)
        problems = pipeline.warnings
        if conflict := state_owner.conflict(pipeline):
            problems = [*problems, conflict]
    except BadPipeline as error:
        pipeline, problems = None, str(error).splitlines()
    click.echo(json.dumps({"file": str(path), "valid": bool(pipeline), "problems": problems}))
    return pipeline or sys.exit(2)


def connect(pipeline: PipelineConfig, as_json: bool) -> int:
    """Try each source and sink, print the results, and return the exit status."""
    import anyio

    from gpustream.cli.logs import logging_to_stderr
    from gpustream.cli.output import print_json, print_table
    from gpustream.runtime import connection_check

    with logging_to_stderr("warning"):
        trials = anyio.run(connection_check.try_all, pipeline)
    if as_json:
        print_json(trial._asdict() for trial in trials)
    else:
        results = {(True, True): "ok", (True, False): "unproven", (False, True): "FAILED"}
        rows = (
            (trial.part, trial.name, results[trial.works, trial.is_proven], trial.detail)
            for trial in trials
        )
        print_table(("PART", "NAME", "RESULT", "DETAIL"), rows)
    return 0 if all(trial.works for trial in trials) else 1
