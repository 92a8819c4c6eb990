"""`gpustream validate`."""

from pathlib import Path

import click

from gpustream.pipeline.config import Pipeline
from gpustream.wording import counted, printable


def summarise(path: Path, pipeline: Pipeline) -> None:
    transforms = len(pipeline.transforms) + sum(len(b.transforms) for b in pipeline.branches)
    parts = (
        counted(len(pipeline.sources), "source"),
        counted(transforms, "transform"),
        counted(len(pipeline.branches), "sink"),
    )
    click.echo(printable(f"{path} is valid: {', '.join(parts)}"))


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
        rows = ((t.part, t.name, "ok" if t.works else "FAILED", t.detail) for t in trials)
        print_table(("PART", "NAME", "RESULT", "DETAIL"), rows)
    return 0 if all(trial.works for trial in trials) else 1
