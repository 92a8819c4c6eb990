"""Declares `gpustream dcgm-exporter`, with that program's flags and environment variables."""

from pathlib import Path
from typing import Any, NamedTuple

import click
from click.core import ParameterSource

from gpustream.cli.drop_ins.common import launch, shared_options
from gpustream.cli.usage import fail
from gpustream.errors import GpustreamError

USUAL_COUNTERS = Path("/etc/dcgm-exporter/default-counters.csv")
# dcgm-exporter's image has these files, and the GPU Operator names the second. They hold the same
# counters, so a deployment that mounts no file of its own there gets the defaults.
_SHIPPED_COUNTERS = USUAL_COUNTERS.name, "dcp-metrics-included.csv"
_LONGEST_MS = 86_400_000


class _Flag(NamedTuple):
    """This describes a flag of dcgm-exporter. `names` is its long name, and then any short one."""

    names: str
    variable: str
    """This is the environment variable. A leading underscore is short for `DCGM_EXPORTER_`."""
    default: Any
    about: str
    """This is the help text. For a flag that is not implemented, it says what happens instead."""

    @property
    def key(self) -> str:
        """This is the name under which click passes the flag's value."""
        return self.names.split()[0].replace("-", "_")

    @property
    def envvar(self) -> str:
        """This is the full name of the flag's environment variable."""
        return f"DCGM_EXPORTER{self.variable}" if self.variable[:1] == "_" else self.variable


# fmt: off
_FLAGS = (
    _Flag("collectors f", "_COLLECTORS", None,
          "The file that lists the counters to serve.  "
          f"[default: {USUAL_COUNTERS}, or built-in defaults if that is missing]"),
    _Flag("configmap-data m", "_CONFIGMAP_DATA", "none",
          "Take the counters from the key `metrics` of the ConfigMap NAMESPACE:NAME, not from -f."),
    _Flag("config-file", "_CONFIG_FILE", None,
          "A YAML file that sets the counters and the interval, unless flags do."),
    _Flag("address a", "_LISTEN", ":9400",
          "The address to listen on. Without a host, listen on every interface."),
    _Flag("collect-interval c", "_INTERVAL", 30000, "The milliseconds between two polls."),
    _Flag("devices d", "_DEVICES_STR", "f",
          "The devices to serve. f: the MIG instances of a GPU that has any, and otherwise the "
          "GPU. g: only GPUs. i: only instances. g:0,2-3: only those GPUs."),
    _Flag("remote-hostengine-info r", "DCGM_REMOTE_HOSTENGINE_INFO", None,
          "Read from the DCGM host engine at HOST:PORT or unix:///PATH."),
    _Flag("no-hostname n", "_NO_HOSTNAME", False, "Leave out the label with the host name."),
    _Flag("use-old-namespace o", "_USE_OLD_NAMESPACE", False, "Use dcgm-exporter 1.x's labels."),
    _Flag("replace-blanks-in-model-name rbmn", "_REPLACE_BLANKS_IN_MODEL_NAME", False,
          "Replace the spaces in the label modelName with dashes."),
    _Flag("xid-count-window-size x", "_XID_COUNT_WINDOW_SIZE", 300000,
          "The window of DCGM_EXP_XID_ERRORS_COUNT, in milliseconds."),
    _Flag("clock-events-count-window-size", "_CLOCK_EVENTS_COUNT_WINDOW_SIZE", 300000,
          "The window of DCGM_EXP_CLOCK_EVENTS_COUNT, in milliseconds."),
    _Flag("kubernetes k", "_KUBERNETES", False, "Label each GPU with its pod, from the kubelet."),
    _Flag("kubernetes-enable-pod-labels", "_KUBERNETES_ENABLE_POD_LABELS", False,
          "With -k, add the pod's own labels, from Kubernetes' API server."),
    _Flag("kubernetes-pod-label-allowlist-regex", "_KUBERNETES_POD_LABEL_ALLOWLIST_REGEX", "",
          "Add only the labels whose names match these patterns, with commas between them."),
    _Flag("kubernetes-enable-pod-uid", "_KUBERNETES_ENABLE_POD_UID", False,
          "With -k, add the label pod_uid, from Kubernetes' API server."),
    _Flag("kubernetes-enable-dra", "KUBERNETES_ENABLE_DRA", False,
          "With -k, also find the pods that have GPUs through Dynamic Resource Allocation."),
    _Flag("pod-resources-kubelet-socket", "DCGM_POD_RESOURCES_KUBELET_SOCKET",
          "/var/lib/kubelet/pod-resources/kubelet.sock", "The path of the kubelet's socket."),
    _Flag("nvidia-resource-names", "NVIDIA_RESOURCE_NAMES", "",
          "Other Kubernetes resource names to treat as GPUs, with commas between them."),
    _Flag("kubernetes-gpu-id-type", "_KUBERNETES_GPU_ID_TYPE", "uid",
          "Either uid or device-name. This has no effect, because both are always understood."),
    _Flag("hpc-job-mapping-dir", "DCGM_HPC_JOB_MAPPING_DIR", "",
          "Label each GPU with its jobs, from this folder, which has a file for each GPU."),
    _Flag("web-config-file", "_WEB_CONFIG_FILE", None,
          "A file of TLS settings, in the format of Prometheus's exporter toolkit."),
    _Flag("debug", "_DEBUG", False, "The same as --log-level debug."),
)
_NO_DUMPS = "gpustream writes no dumps"
_NO_DCGM = "gpustream embeds no DCGM"
_NO_HISTORY = "only the latest values are kept"
_OWN_LIMITS = "gpustream has its own limits"
_RELEASE = "`gpustream release` lets go of the GPUs"
# These flags are not implemented, but every series that is served is still right without them. So
# they only cause a warning, and a deployment that sets them starts.
_IGNORED = (
    _Flag("kubernetes-virtual-gpus", "KUBERNETES_VIRTUAL_GPUS", False,
          "a shared GPU always has series for each of its pods, with the whole GPU's values"),
    _Flag("container-labels", "_CONTAINER_LABELS", False, "no container runtime is asked"),
    _Flag("container-runtime-socket", "DCGM_CONTAINER_RUNTIME_SOCKET", "",
          "no container runtime is asked"),
    _Flag("switch-devices s", "_OTHER_DEVICES_STR", "f",
          "every switch that a host engine has is served"),
    _Flag("cpu-devices p", "_CPU_DEVICES_STR", "f", "gpustream reads no CPUs"),
    _Flag("enable-dcgm-log", "_ENABLE_DCGM_LOG", False, _NO_DCGM),
    _Flag("dcgm-log-level", "_DCGM_LOG_LEVEL", "NONE", _NO_DCGM),
    _Flag("dcgm-cleanup-timeout", "", "", _NO_DCGM),
    _Flag("watch-max-keep-age", "_WATCH_MAX_KEEP_AGE", "", _NO_HISTORY),
    _Flag("watch-max-keep-samples", "_WATCH_MAX_KEEP_SAMPLES", "", _NO_HISTORY),
    _Flag("dump-enabled", "_DUMP_ENABLED", False, _NO_DUMPS),
    _Flag("dump-directory", "_DUMP_DIRECTORY", "/tmp/dcgm-exporter-debug", _NO_DUMPS),
    _Flag("dump-retention", "_DUMP_RETENTION", "24", _NO_DUMPS),
    _Flag("dump-compression", "_DUMP_COMPRESSION", True, _NO_DUMPS),
    _Flag("dump-min-interval", "_DUMP_MIN_INTERVAL", "", _NO_DUMPS),
    _Flag("dump-max-file-bytes", "_DUMP_MAX_FILE_BYTES", "", _NO_DUMPS),
    _Flag("dump-max-total-bytes", "_DUMP_MAX_TOTAL_BYTES", "", _NO_DUMPS),
    _Flag("dump-max-files", "_DUMP_MAX_FILES", "", _NO_DUMPS),
    _Flag("disable-startup-validate", "DISABLE_STARTUP_VALIDATE", False,
          "gpustream has no such checks"),
    _Flag("health-require-gpus", "_HEALTH_REQUIRE_GPUS", False,
          "/health fails whenever sampling has stalled"),
    _Flag("enable-gpu-bind-unbind-watch", "_ENABLE_GPU_BIND_UNBIND_WATCH", False, _RELEASE),
    _Flag("gpu-bind-unbind-poll-interval", "_GPU_BIND_UNBIND_POLL_INTERVAL", "1s", _RELEASE),
    _Flag("enable-pprof", "_ENABLE_PPROF", False, "gpustream is not a Go program"),
    _Flag("enable-exporter-metrics", "_ENABLE_EXPORTER_METRICS", False,
          "gpustream is not a Go program"),
    _Flag("web-read-timeout", "_WEB_READ_TIMEOUT", "", _OWN_LIMITS),
    _Flag("web-write-timeout", "_WEB_WRITE_TIMEOUT", "", _OWN_LIMITS),
    _Flag("max-concurrent-scrapes", "_MAX_CONCURRENT_SCRAPES", "", _OWN_LIMITS),
    _Flag("hpc-job-mapping-max-file-bytes", "DCGM_HPC_JOB_MAPPING_MAX_FILE_BYTES", "", _OWN_LIMITS),
    _Flag("hpc-job-mapping-max-job-id-bytes", "DCGM_HPC_JOB_MAPPING_MAX_JOB_ID_BYTES", "",
          _OWN_LIMITS),
    _Flag("hpc-job-mapping-max-jobs-per-file", "DCGM_HPC_JOB_MAPPING_MAX_JOBS_PER_FILE", "",
          _OWN_LIMITS),
)
# These flags are refused. Ignoring them would serve other GPUs than were asked for, or on another
# address.
_REFUSED = (
    _Flag("fake-gpus", "_USE_FAKE_GPUS", False, "try --source simulated"),
    _Flag("web-systemd-socket", "_SYSTEMD_SOCKET", False, "it opens its own port; give that to -a"),
)
# fmt: on
_REPEATABLE = ("nvidia_resource_names", "kubernetes_pod_label_allowlist_regex")
_ALL_FLAGS = (*_FLAGS, *_IGNORED, *_REFUSED)
_BY_NAME = {name: flag for flag in _ALL_FLAGS for name in flag.names.split()}


class _GoFlags(click.Command):
    """This command parses flags as a Go program does.

    Any name may have one dash or two, and a boolean flag takes a value only after `=`.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Rewrite each flag into the form `--name=value`, and let click parse the result."""
        rewritten = []
        lists: dict[str, list[str]] = {key: [] for key in _REPEATABLE}
        words = iter(args)
        for word in words:
            name, equals, value = word.lstrip("-").partition("=")
            if not word.startswith("-") or not (flag := _BY_NAME.get(name)):
                # gpustream's own long flags, such as --source, may have a single dash too.
                lacks_a_dash = word.startswith("-") and not word.startswith("--") and len(name) > 1
                rewritten.append(f"-{word}" if lacks_a_dash else word)
                continue
            given: str | None = value
            if not equals:
                given = "true" if type(flag.default) is bool else next(words, None)
            if flag.key in lists and given:
                lists[flag.key].append(given)
                given = ",".join(lists[flag.key])
            long_name = f"--{flag.names.split()[0]}"
            rewritten.append(long_name if given is None else f"{long_name}={given}")
        return super().parse_args(ctx, rewritten)


def _option(flag: _Flag) -> click.Option:
    """Return the click option for a flag. One that is not implemented is hidden from `--help`."""
    long, *short = flag.names.split()
    # An interval that is too short is not refused here, because the plan raises it to the minimum.
    least = None if long == "collect-interval" else 1
    kinds = {bool: click.BOOL, int: click.IntRange(least, _LONGEST_MS)}
    return click.Option(
        [f"--{long}", *(f"-{name}" for name in short)],
        type=kinds.get(
            type(flag.default), click.Path(readable=False) if long == "collectors" else click.STRING
        ),
        metavar={bool: "[=BOOL]", int: "MS"}.get(type(flag.default)),
        default=flag.default,
        show_default=bool(flag.default),
        envvar=flag.envvar or None,
        show_envvar=True,
        help=flag.about,
        hidden=flag not in _FLAGS,
    )


@click.command("dcgm-exporter", cls=_GoFlags, params=list(map(_option, _ALL_FLAGS)))
@click.option(
    "--hostname-label",
    type=click.Choice(["Hostname", "hostname"]),
    default="Hostname",
    show_default=True,
    envvar="GPUSTREAM_HOSTNAME_LABEL",
    show_envvar=True,
    help="The name of the label with the host name. Releases of dcgm-exporter after 4.5.3-4.8.2 "
    "spell it in lower case.",
)
@click.version_option(
    None, "--version", "-v", package_name="gpustream", message="gpustream %(version)s"
)
@shared_options
@click.pass_context
def command(context: click.Context, /, **flags: Any) -> None:
    """Serve dcgm-exporter's metrics, from NVIDIA or AMD GPUs.

    This takes dcgm-exporter's flags and environment variables. Those that are not listed here are
    ignored with a warning, except for a few that cannot safely be ignored, which are refused.
    """
    from gpustream.cli.drop_ins import dcgm_plan

    def spelling(flag: _Flag) -> str:
        is_variable = context.get_parameter_source(flag.key) is ParameterSource.ENVIRONMENT
        name = f"--{flag.names.split()[0]}"
        return f"{name} (set by {flag.envvar})" if is_variable else name

    for flag in _REFUSED:
        if flags[flag.key] != flag.default:
            raise click.UsageError(f"gpustream does not implement {spelling(flag)}: {flag.about}")
    ignored = [
        f"{spelling(flag)} is ignored: {flag.about}"
        for flag in _IGNORED
        if flags[flag.key] != flag.default
    ]
    if flags["config_file"]:
        ignored += _apply_config_file(context, flags)
    if flags["debug"]:
        flags["log_level"] = "debug"
    path = Path(flags["collectors"] or USUAL_COUNTERS).absolute()
    is_shipped = path.parent == USUAL_COUNTERS.parent and path.name in _SHIPPED_COUNTERS
    counters: Path | str | None = None if is_shipped and not path.exists() else path
    if flags["configmap_data"] not in ("none", ""):
        counters = _read_configmap(flags["configmap_data"])
    # With -r the GPUs may be on another host. The sink then reports a lack of instances, once it
    # has seen the GPUs.
    is_local = flags["remote_hostengine_info"] is None
    if flags["devices"] == "i" and is_local and not flags["print_pipeline"]:
        from gpustream.cli.drop_ins import dcgm_instances

        dcgm_instances.require_an_instance(flags["source"])
    launch(lambda: dcgm_plan.make(flags, counters, ignored), flags, path)


def _read_configmap(reference: str) -> str:
    from gpustream.cli.drop_ins import dcgm_configmap

    try:
        return dcgm_configmap.read(reference)
    except GpustreamError as error:
        raise GpustreamError(f"-m {reference}: {error}") from None


def _apply_config_file(context: click.Context, flags: dict[str, Any]) -> list[str]:
    """Fill in `flags` from the config file, where no flag or variable is set. Return warnings."""
    from gpustream.cli.drop_ins import dcgm_config

    try:
        config = dcgm_config.read(Path(flags["config_file"]))
    except GpustreamError as error:
        fail(f"gpustream: {error}", 2)
    flags["collectors"] = flags["collectors"] or config.counters
    is_unset = context.get_parameter_source("collect_interval") is ParameterSource.DEFAULT
    if is_unset and config.interval_ms is not None:
        flags["collect_interval"] = config.interval_ms
    return config.warnings
