"""`gpustream dcgm-exporter`: that program's flags and environment variables."""

from pathlib import Path
from typing import Any, NamedTuple

import click

from gpustream.cli.drop_ins.common import launch, shared_options

USUAL_COUNTERS = Path("/etc/dcgm-exporter/default-counters.csv")
_LONGEST_MS = 86_400_000


class _Flag(NamedTuple):
    names: str
    variable: str
    """With DCGM_EXPORTER_ for a leading underscore."""
    default: Any
    about: str
    """For one that is not implemented, why not."""

    @property
    def key(self) -> str:
        return self.names.split()[0].replace("-", "_")

    @property
    def envvar(self) -> str:
        return f"DCGM_EXPORTER{self.variable}" if self.variable[0] == "_" else self.variable


# fmt: off
_FLAGS = (
    _Flag("collectors f", "_COLLECTORS", None,
          f"The counters file.  [default: {USUAL_COUNTERS}, or the same counters without it]"),
    _Flag("address a", "_LISTEN", ":9400", "Where to listen; with no host, on every interface."),
    _Flag("collect-interval c", "_INTERVAL", 30000, "Milliseconds between polls."),
    _Flag("devices d", "_DEVICES_STR", "f",
          "f: each GPU, or else its instances. g: GPUs. i: instances. g:0,2-3: those GPUs."),
    _Flag("remote-hostengine-info r", "DCGM_REMOTE_HOSTENGINE_INFO", None,
          "Read the host engine at HOST:PORT or unix:///PATH."),
    _Flag("no-hostname n", "_NO_HOSTNAME", False, "Leave out the host's label."),
    _Flag("use-old-namespace o", "_USE_OLD_NAMESPACE", False, "Use the labels of 1.x."),
    _Flag("replace-blanks-in-model-name rbmn", "_REPLACE_BLANKS_IN_MODEL_NAME", False,
          "Put dashes for the spaces in modelName."),
    _Flag("xid-count-window-size x", "_XID_COUNT_WINDOW_SIZE", 300000,
          "Milliseconds that DCGM_EXP_XID_ERRORS_COUNT looks back."),
    _Flag("clock-events-count-window-size", "_CLOCK_EVENTS_COUNT_WINDOW_SIZE", 300000,
          "Milliseconds that DCGM_EXP_CLOCK_EVENTS_COUNT looks back."),
    _Flag("kubernetes k", "_KUBERNETES", False, "Label each GPU with its pod, from the kubelet."),
    _Flag("pod-resources-kubelet-socket", "DCGM_POD_RESOURCES_KUBELET_SOCKET",
          "/var/lib/kubelet/pod-resources/kubelet.sock", "Where the kubelet is."),
    _Flag("nvidia-resource-names", "NVIDIA_RESOURCE_NAMES", "",
          "More resources that are GPUs, with commas between them."),
    _Flag("kubernetes-gpu-id-type", "_KUBERNETES_GPU_ID_TYPE", "uid",
          "Either uid or device-name; both forms are always understood."),
    _Flag("hpc-job-mapping-dir", "DCGM_HPC_JOB_MAPPING_DIR", "",
          "Label each GPU with the jobs in its file in this folder."),
    _Flag("web-config-file", "_WEB_CONFIG_FILE", None, "TLS, in the exporter toolkit's format."),
    _Flag("debug", "_DEBUG", False, "The same as --log-level debug."),
)
_NO_PODS = "it knows of pods only what the kubelet's List tells"
_NO_DUMPS = "it writes no dumps"
_ALL_SWITCHES = "it serves every switch that a host engine has"
_NOT_IMPLEMENTED = (
    _Flag("kubernetes-enable-pod-labels", "_KUBERNETES_ENABLE_POD_LABELS", False, _NO_PODS),
    _Flag("kubernetes-enable-pod-uid", "_KUBERNETES_ENABLE_POD_UID", False, _NO_PODS),
    _Flag("kubernetes-pod-label-allowlist-regex", "_KUBERNETES_POD_LABEL_ALLOWLIST_REGEX", "",
          _NO_PODS),
    _Flag("kubernetes-virtual-gpus", "KUBERNETES_VIRTUAL_GPUS", False,
          "a shared GPU always has series for each of its pods, with the whole GPU's values"),
    _Flag("kubernetes-enable-dra", "KUBERNETES_ENABLE_DRA", False, _NO_PODS),
    _Flag("configmap-data m", "_CONFIGMAP_DATA", "none", "mount it, and name the file with -f"),
    _Flag("switch-devices s", "_OTHER_DEVICES_STR", "f", _ALL_SWITCHES),
    _Flag("cpu-devices p", "_CPU_DEVICES_STR", "f", "it reads no CPUs"),
    _Flag("fake-gpus", "_USE_FAKE_GPUS", False, "try --source simulated"),
    _Flag("enable-dcgm-log", "_ENABLE_DCGM_LOG", False, "it embeds no DCGM"),
    _Flag("dcgm-log-level", "_DCGM_LOG_LEVEL", "NONE", "it embeds no DCGM"),
    _Flag("dump-enabled", "_DUMP_ENABLED", False, _NO_DUMPS),
    _Flag("dump-directory", "_DUMP_DIRECTORY", "/tmp/dcgm-exporter-debug", _NO_DUMPS),
    _Flag("dump-retention", "_DUMP_RETENTION", "24", _NO_DUMPS),
    _Flag("dump-compression", "_DUMP_COMPRESSION", True, _NO_DUMPS),
    _Flag("disable-startup-validate", "DISABLE_STARTUP_VALIDATE", False, "it has no such checks"),
    _Flag("enable-gpu-bind-unbind-watch", "_ENABLE_GPU_BIND_UNBIND_WATCH", False,
          "`gpustream release` lets go of the GPUs"),
    _Flag("gpu-bind-unbind-poll-interval", "_GPU_BIND_UNBIND_POLL_INTERVAL", "1s",
          "`gpustream release` lets go of the GPUs"),
    _Flag("enable-pprof", "_ENABLE_PPROF", False, "it is not a Go program"),
    _Flag("web-systemd-socket", "_SYSTEMD_SOCKET", False, "it opens its own port"),
)
# fmt: on
_BY_NAME = {name: flag for flag in (*_FLAGS, *_NOT_IMPLEMENTED) for name in flag.names.split()}


class _GoFlags(click.Command):
    """Go takes one dash or two before any name, and a switch's value only after `=`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own, rest = [], iter(args)
        for word in rest:
            name, equals, value = word.lstrip("-").partition("=")
            if word[:1] != "-" or not (flag := _BY_NAME.get(name)):
                own.append(
                    f"-{word}" if word[:1] == "-" and word[1:2] != "-" and name[1:] else word
                )
                continue
            given = value if equals else "true" if type(flag.default) is bool else next(rest, None)
            own.append(f"--{flag.names.split()[0]}" + ("" if given is None else f"={given}"))
        return super().parse_args(ctx, own)


def _option(flag: _Flag) -> click.Option:
    long, *short = flag.names.split()
    kinds = {bool: click.BOOL, int: click.IntRange(1, _LONGEST_MS)}
    return click.Option(
        [f"--{long}", *(f"-{name}" for name in short)],
        type=kinds.get(
            type(flag.default), click.Path(readable=False) if long == "collectors" else click.STRING
        ),
        metavar={bool: "[=BOOL]", int: "MS"}.get(type(flag.default)),
        default=flag.default,
        show_default=bool(flag.default),
        envvar=flag.envvar,
        show_envvar=True,
        help=flag.about,
        hidden=flag in _NOT_IMPLEMENTED,
    )


@click.command("dcgm-exporter", cls=_GoFlags, params=list(map(_option, _FLAGS + _NOT_IMPLEMENTED)))
@click.option(
    "--hostname-label",
    type=click.Choice(["Hostname", "hostname"]),
    default="Hostname",
    show_default=True,
    envvar="GPUSTREAM_HOSTNAME_LABEL",
    show_envvar=True,
    help="dcgm-exporter has it in lower case after 4.5.3-4.8.2.",
)
@click.version_option(
    None, "--version", "-v", package_name="gpustream", message="gpustream %(version)s"
)
@shared_options
@click.pass_context
def command(context: click.Context, /, **flags: Any) -> None:
    """Serve what dcgm-exporter does, from NVIDIA or AMD GPUs.

    Its other flags and variables are refused, unless they have their default values.
    """
    from gpustream.cli.drop_ins import dcgm_plan

    for flag in _NOT_IMPLEMENTED:
        if flags[flag.key] != flag.default:
            is_variable = (
                context.get_parameter_source(flag.key) is click.core.ParameterSource.ENVIRONMENT
            )
            name = f"--{flag.names.split()[0]}" + f" (set by {flag.envvar})" * is_variable
            raise click.UsageError(f"gpustream does not implement {name}: {flag.about}")
    if flags["debug"]:
        flags["log_level"] = "debug"
    path = Path(flags["collectors"] or USUAL_COUNTERS).absolute()
    counters = None if path == USUAL_COUNTERS and not path.exists() else path
    launch(lambda: dcgm_plan.make(flags, counters), flags, path)
