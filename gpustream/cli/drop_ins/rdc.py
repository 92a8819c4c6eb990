"""Implements `gpustream rdc-prometheus` and `gpustream rdc-rest`, which stand in for AMD's RDC."""

import math
import re
from pathlib import Path
from typing import Any

import click

from gpustream.cli.drop_ins.common import Plan, WithVariables, launch, shared_options
from gpustream.errors import GpustreamError

_LIST_FLAGS = ("--rdc_fields", "--rdc_gpu_indexes")
_LOCAL_HOSTS = ("localhost", "127.0.0.1", "[::1]", "0.0.0.0", "")


class _ListFlags(click.Command):
    """This command parses lists as argparse does: a list is all the words up to the next flag."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Repeat a list's flag before each of its words, which is the form that click takes."""
        rewritten: list[str] = []
        flag = ""
        for word in args:
            if word.startswith("-"):
                flag = word if word in _LIST_FLAGS else ""
            elif flag and rewritten[-1] != flag:
                rewritten.append(flag)
            rewritten.append(word)
        return super().parse_args(ctx, rewritten)


@click.command("rdc-prometheus", cls=_ListFlags, context_settings={"show_default": True})
@click.option(
    "--listen_port", type=click.IntRange(1, 65535), default=5000, help="The port to listen on."
)
@click.option(
    "--listen_address",
    default="",
    help="The host to listen on. If it is empty, listen on every interface.",
)
@click.option(
    "--rdc_embedded",
    is_flag=True,
    help="This has no effect, because the GPUs are always read directly.",
)
@click.option(
    "--rdc_unauth",
    is_flag=True,
    help="This has no effect, because gpustream does not connect to rdcd.",
)
@click.option(
    "--rdc_ip_port",
    default="localhost:50051",
    help="The address of rdcd. gpustream reads only local GPUs, so another node is refused.",
)
@click.option(
    "--rdc_update_freq",
    type=click.FloatRange(0.01, 86400),
    default=10,
    help="The seconds between two polls.",
)
@click.option(
    "--rdc_max_keep_age",
    type=click.FloatRange(0, 3650 * 86400),
    default=3600,
    help="The most seconds for which a value is served. It is dropped sooner if two polls are "
    "missed.",
)
@click.option(
    "--rdc_max_keep_samples",
    type=click.IntRange(0),
    default=1000,
    help="This has no effect. As in RDC's plugin, only the latest sample is served.",
)
@click.option(
    "--rdc_fields",
    metavar="NAME...",
    multiple=True,
    help="The fields to serve, such as RDC_FI_GPU_UTIL.",
)
@click.option(
    "--rdc_fields_file",
    type=click.Path(path_type=Path),
    help="A file that lists the fields to serve, one on each line.",
)
@click.option(
    "--rdc_gpu_indexes",
    metavar="INDEX...",
    multiple=True,
    help="The GPUs to serve, such as 0 1, or a partition, such as g0.1.",
)
@click.option(
    "--enable_plugin_monitoring",
    is_flag=True,
    help="Also serve the metrics process_* and python_info.",
)
@shared_options
def prometheus_command(**flags: Any) -> None:
    """Serve RDC's Prometheus metrics, from AMD or NVIDIA GPUs.

    This takes the flags of RDC's Prometheus plugin, and needs no rdcd.
    """
    launch(lambda: _prometheus_plan(flags), flags)


@click.command("rdc-rest")
@click.option(
    "--listen",
    default=":50052",
    show_default=True,
    help="The address to listen on. Without a host, listen on every interface, as RDC does.",
)
@click.option(
    "--token-file",
    type=click.Path(path_type=Path),
    help="Require clients to send the bearer token that is in this file.",
)
@shared_options
def rest_command(**flags: Any) -> None:
    """Serve RDC's REST API, from AMD or NVIDIA GPUs."""
    token = flags["token_file"] and WithVariables(f"${{file:{flags['token_file'].absolute()}}}")
    document = {
        "name": "rdc-rest",
        "api": {"listen": flags["listen"], "token": token},
        "sources": [{"type": flags["source"], "interval": "10s"}],
    }
    launch(lambda: Plan(document, [], {"listen": "--listen", "token": "--token-file"}), flags)


def _prometheus_plan(flags: dict[str, Any]) -> Plan:
    """Return the pipeline that is equivalent to the flags of RDC's Prometheus plugin."""
    from gpustream.node import short_name
    from gpustream.sinks.dialects import rdc_index
    from gpustream.units import format_duration

    daemon = re.sub(r":[0-9]*$", "", flags["rdc_ip_port"]).lower()
    is_here = daemon in _LOCAL_HOSTS or daemon.partition(".")[0] == short_name().lower()
    if not is_here and not flags["rdc_embedded"]:
        raise GpustreamError(
            f"--rdc_ip_port {flags['rdc_ip_port']}: gpustream reads the GPUs itself and cannot "
            "speak to an rdcd; run it on that node"
        )
    served, watched, warnings = _fields(flags["rdc_fields"], flags["rdc_fields_file"])
    try:
        indexes = [rdc_index(word) for word in _words(flags["rdc_gpu_indexes"])]
    except ValueError as error:
        raise GpustreamError(f"--rdc_gpu_indexes: {error}") from None
    interval, age = flags["rdc_update_freq"], flags["rdc_max_keep_age"]
    if math.isnan(interval + age):
        raise GpustreamError("--rdc_update_freq and --rdc_max_keep_age take a number of seconds")
    source = {"type": flags["source"], "fields": watched}
    host = flags["listen_address"].strip("[]")
    sink = {
        "type": "prometheus",
        "listen": f"{f'[{host}]' if ':' in host else host}:{flags['listen_port']}",
        "dialect": "rdc",
        "rdc": {"fields": served, "gpu_indexes": indexes or None},
        "stale_after": format_duration(age) if 0 < age < max(60, 3 * interval) else None,
        "process_metrics": flags["enable_plugin_monitoring"] or None,
    }
    sources = [source | {"interval": format_duration(interval)}]
    return Plan(
        {"name": "rdc-prometheus", "sources": sources, "sinks": [sink]},
        warnings,
        {"interval": "--rdc_update_freq", "listen": "--listen_address"},
    )


def _fields(given: tuple[str, ...], file: Path | None) -> tuple[list[str], list[str], list[str]]:
    """Return the RDC fields to serve, the fields to watch for them, and warnings about the rest."""
    from gpustream.fields import outside, rdc
    from gpustream.files import read_small_text

    names = _words(given)
    if not names and file:
        try:
            names = _words([line.partition("#")[0] for line in read_small_text(file).splitlines()])
        except ValueError as error:
            raise GpustreamError(f"{file}: {error}") from None
    served, warnings = [], []
    for name in dict.fromkeys(names if given or file else rdc.DEFAULT_FIELDS):
        try:
            found = rdc.find(name)
            if why := outside.why_left_out(found.name):
                warnings.append(f"{found.name} is unavailable: {why}")
            else:
                served.append(found)
        except ValueError as error:
            warnings.append(str(error))
    if not served:
        raise GpustreamError("\n".join(["no field that can be served was named", *warnings[:20]]))
    watched = [rdc_field.name for rdc_field in served if rdc_field.field]
    return [rdc_field.name for rdc_field in served], watched or ["up"], warnings


def _words(texts: tuple[str, ...] | list[str]) -> list[str]:
    """Split texts into words at spaces, commas, semicolons and quotes."""
    return [word for text in texts for word in re.findall(r"""[^\s,;"']+""", text)]
