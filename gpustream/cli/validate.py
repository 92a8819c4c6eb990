"""`gpustream validate`."""

import json
import sys
from pathlib import Path

import click

from gpustream.pipeline import config, ownership
from gpustream.pipeline.config import Pipeline
from gpustream.pipeline.problems import BadPipeline
from gpustream.wording import counted, printable


def summarise(path: Path, pipeline: Pipeline) -> None:
    transforms = len(pipeline.transforms) + sum(len(b.transforms) for b in pipeline.branches)
    parts = (
        counted(len(pipeline.sources), "source"),
        counted(transforms, "transform"),
        counted(len(pipeline.branches), "sink"),
    )
    click.echo(printable(f"{path} is valid: {', '.join(parts)}"))


def load_as_json(path: Path) -> Pipeline:
    """Prints the verdict, and exits unless it is valid."""
    pipeline: Pipeline | None
    try:
        pipeline = config.load(path)
        problems = pipeline.warnings
        if conflict := ownership.conflict(pipeline):
            problems = [*problems, conflict]
    except BadPipeline as error:
        pipeline, problems = None, str(error).splitlines()
    click.echo(json.dumps({"file": str(path), "valid": bool(pipeline), "problems": problems}))
    return pipeline or sys.exit(2)


def connect(pipeline: Pipeline, as_json: bool) -> int:
    """Returns the exit status."""
    import anyio

    from gpustream.cli.logs import logging_to_stderr
    from gpustream.cli.output import print_json, print_table
    from gpustream.pipeline import probe

    with logging_to_stderr("warning"):
        trials = anyio.run(probe.try_all, pipeline)
    if as_json:
        print_json(trial._asdict() for trial in trials)
    else:
        results = {(True, True): "ok", (True, False): "unproven", (False, True): "FAILED"}
        rows = ((t.part, t.name, results[t.works, t.is_proven], t.detail) for t in trials)
        print_table(("PART", "NAME", "RESULT", "DETAIL"), rows)
    return 0 if all(trial.works for trial in trials) else 1
