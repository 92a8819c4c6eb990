"""`gpustream rdc-prometheus` and `gpustream rdc-rest`."""

import math
import re
from pathlib import Path
from typing import Any

import click

from gpustream.cli.drop_ins.common import Plan, Raw, launch, shared_options
from gpustream.errors import GpustreamError

_LISTS = ("--rdc_fields", "--rdc_gpu_indexes")
_HERE = ("localhost", "127.0.0.1", "[::1]", "0.0.0.0", "")


class _ListFlags(click.Command):
    """With argparse, a list is all the words up to the next flag."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own: list[str] = []
        flag = ""
        for word in args:
            if word.startswith("-"):
                flag = word if word in _LISTS else ""
            elif flag and own[-1] != flag:
                own.append(flag)
            own.append(word)
        return super().parse_args(ctx, own)


@click.command("rdc-prometheus", cls=_ListFlags, context_settings={"show_default": True})
@click.option("--listen_port", type=click.IntRange(1, 65535), default=5000, help="The port.")
@click.option("--listen_address", default="", help="The host to listen on.  [default: every one]")
@click.option("--rdc_embedded", is_flag=True, help="Accepted: the GPUs are always read directly.")
@click.option("--rdc_unauth", is_flag=True, help="Accepted: there is no rdcd to prove oneself to.")
@click.option("--rdc_ip_port", default="localhost:50051", help="Refused unless it is this node.")
@click.option(
    "--rdc_update_freq",
    type=click.FloatRange(0.01, 86400),
    default=10,
    help="Seconds between polls.",
)
@click.option(
    "--rdc_max_keep_age",
    type=click.FloatRange(0, 3650 * 86400),
    default=3600,
    help="The most seconds that a value is served. It goes sooner once it has missed two polls.",
)
@click.option(
    "--rdc_max_keep_samples",
    type=click.IntRange(0),
    default=1000,
    help="Accepted: as in the plugin, only the latest is served.",
)
@click.option("--rdc_fields", metavar="NAME...", multiple=True, help="Such as RDC_FI_GPU_UTIL.")
@click.option("--rdc_fields_file", type=click.Path(path_type=Path), help="One name a line.")
@click.option("--rdc_gpu_indexes", metavar="INDEX...", multiple=True, help="Such as 0 1, or g0.1.")
@click.option("--enable_plugin_monitoring", is_flag=True, help="Serve process_* and python_info.")
@shared_options
def prometheus_command(**flags: Any) -> None:
    """Serve what RDC's Prometheus plugin does, from AMD or NVIDIA GPUs."""
    launch(lambda: _prometheus_plan(flags), flags)


@click.command("rdc-rest")
@click.option(
    "--listen",
    default=":50052",
    show_default=True,
    help="Where to listen; with no host, on every interface, as RDC's own does.",
)
@click.option("--token-file", type=click.Path(path_type=Path), help="Ask for this bearer token.")
@shared_options
def rest_command(**flags: Any) -> None:
    """Serve RDC's REST API, from AMD or NVIDIA GPUs."""
    token = flags["token_file"] and Raw(f"${{file:{flags['token_file'].absolute()}}}")
    document = {
        "name": "rdc-rest",
        "api": {"listen": flags["listen"], "token": token},
        "sources": [{"type": flags["source"], "interval": "10s"}],
    }
    launch(lambda: Plan(document, [], {"listen": "--listen", "token": "--token-file"}), flags)


def _prometheus_plan(flags: dict[str, Any]) -> Plan:
    from gpustream.node import short_name
    from gpustream.sinks.prometheus import rdc_index
    from gpustream.units import format_duration

    daemon = re.sub(r":[0-9]*$", "", flags["rdc_ip_port"]).lower()
    is_here = daemon in _HERE or daemon.partition(".")[0] == short_name().lower()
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
    """Those to serve, those to watch, and warnings."""
    from gpustream.fields import outside, rdc
    from gpustream.files import small_text

    names = _words(given)
    if not names and file:
        try:
            names = _words([line.partition("#")[0] for line in small_text(file).splitlines()])
        except ValueError as error:
            raise GpustreamError(f"{file}: {error}") from None
    served, warnings = [], []
    for name in dict.fromkeys(names if given or file else rdc.DEFAULT_FIELDS):
        try:
            if why := outside.why_left_out((found := rdc.find(name)).name):
                warnings.append(f"{found.name} is unavailable: {why}")
            else:
                served.append(found)
        except ValueError as error:
            warnings.append(str(error))
    if not served:
        raise GpustreamError("\n".join(["no field that can be served was named", *warnings[:20]]))
    watched = [one.name for one in served if one.field]
    return [one.name for one in served], watched or ["up"], warnings


def _words(texts: tuple[str, ...] | list[str]) -> list[str]:
    return [word for text in texts for word in re.findall(r"""[^\s,;"']+""", text)]
