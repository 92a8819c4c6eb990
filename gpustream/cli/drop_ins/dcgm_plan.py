"""Builds the pipeline that is equivalent to dcgm-exporter's flags and counters file."""

import os
import re
import socket
from pathlib import Path
from typing import Any

import yaml

from gpustream.cli.drop_ins.common import Plan
from gpustream.errors import GpustreamError
from gpustream.fields import equivalents, lookup
from gpustream.fields.catalog import LEAST_PROFILING_INTERVAL
from gpustream.files import read_small_text
from gpustream.formats.prometheus import counters as counters_file
from gpustream.net.listen_options import parse_address
from gpustream.units import format_duration
from gpustream.watch.engine import SHORTEST_INTERVAL

_RANGES = re.compile(r"[0-9]{1,4}(-[0-9]{1,4})?(,[0-9]{1,4}(-[0-9]{1,4})?)*")
# This maps the exporter toolkit's keys to the options of a sink's `tls`.
_TLS_FILES = {"cert_file": "cert", "key_file": "key", "client_ca_file": "client_ca"}
_FLAGS = {"interval": "-c", "kubelet": "-k", "mapping_dir": "--hpc-job-mapping-dir"}
_FLAGS |= {"pod_labels": "--kubernetes-pod-label-allowlist-regex"}
_FLAGS |= {option: f"--web-config-file: {key}" for key, option in _TLS_FILES.items()}


def make(flags: dict[str, Any], counters: Path | str | None, ignored: list[str]) -> Plan:
    """Return the plan for these flags. Raise GpustreamError if they cannot be honoured.

    `counters` is a file, a ConfigMap's text, or None for the defaults. `ignored` has a warning for
    each setting that the plan leaves out.
    """
    source, host = {"type": flags["source"]}, None
    if (remote := flags["remote_hostengine_info"]) is not None:
        if flags["source"] not in ("auto", "dcgm"):
            raise GpustreamError(f"-r reads a host engine, and --source {flags['source']} does not")
        source = {"type": "dcgm", "address": re.sub(r"^(tcp|unix)://", "", remote)}
        host = _remote_host(source["address"])
    devices, gpus = _parse_devices(flags["devices"])
    job_sources = _job_sources(flags)
    # A job can hold a MIG instance, so the labels of jobs need the instances to be watched too.
    needs_instances = devices == "i" or (devices == "f" and bool(job_sources))
    fields, names, warnings = _fields_to_watch(counters, source["type"], needs_instances)
    has_health = counters_file.HEALTH_STATUS in names
    has_xids = has_health or any("xid" in name.lower() for name in names)
    fields += ["default"] if has_health else []
    warnings = [*ignored, *warnings]
    interval_ms = flags["collect_interval"]
    least_ms, why = _least_interval(fields, source["type"])
    if interval_ms < least_ms:
        warnings.append(f"-c {interval_ms} is raised to {least_ms}, the least{why}")
    source |= {"gpus": gpus, "fields": fields, "interval": _duration(max(interval_ms, least_ms))}
    sources: list[dict[str, Any]] = [source]
    if source["type"] != "dcgm":
        source["required"] = True
    # The worst Xids appear only in the kernel log. A host engine reads that log itself.
    if has_xids and source["type"] in ("auto", "nvml"):
        sources.append({"type": "kernel_log", "from": "end"})
    sources += job_sources
    transforms: list[dict[str, Any]] = [{"type": "health"}] if has_health else []
    transforms += [{"type": "jobs", "idle_for": "0", "xid_jobs": 0}] if job_sources else []
    style = {
        "counters": counters if isinstance(counters, Path) else None,
        "rows": _counter_rows(counters) if isinstance(counters, str) else None,
        "hostname_label": "none" if flags["no_hostname"] else flags["hostname_label"],
        "old_namespace": flags["use_old_namespace"],
        "replace_blanks": flags["replace_blanks_in_model_name"],
        "pod_uid": (flags["kubernetes"] and flags["kubernetes_enable_pod_uid"]) or None,
        "devices": devices,
        "xid_window": _duration(flags["xid_count_window_size"]),
        "clock_events_window": _duration(flags["clock_events_count_window_size"]),
    }
    sink = {"type": "prometheus", "listen": _listen_address(flags["address"]), "dialect": "dcgm"}
    sinks = [sink | {"dcgm": style, "tls": _tls(flags["web_config_file"])}]
    # dcgm-exporter gives the full host name, where gpustream would drop the domain.
    if not host and not os.environ.get("NODE_NAME") and "." in socket.gethostname():
        host = socket.gethostname()
    parts = {"sources": sources, "transforms": transforms or None, "sinks": sinks}
    return Plan({"name": "dcgm-exporter", "host": host} | parts, warnings, _FLAGS)


def _job_sources(flags: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the `jobs` source that finds the pods or jobs for labels, if the flags ask for any."""
    if flags["kubernetes_gpu_id_type"] not in ("uid", "device-name"):
        raise GpustreamError("--kubernetes-gpu-id-type is either uid or device-name")
    places: dict[str, Any] = {}
    if folder := flags["hpc_job_mapping_dir"]:
        places["mapping_dir"] = Path(folder)
    if flags["kubernetes"]:
        places["kubelet"] = Path(flags["pod_resources_kubelet_socket"])
        places["resources"] = re.findall(r"[^,\s]+", flags["nvidia_resource_names"]) or None
        places["pod_details"] = flags["kubernetes_enable_pod_uid"] or None
        places["dra"] = flags["kubernetes_enable_dra"] or None
        if flags["kubernetes_enable_pod_labels"]:
            patterns = flags["kubernetes_pod_label_allowlist_regex"].split(",")
            places["pod_labels"] = [each.strip() for each in patterns if each.strip()] or ["."]
    interval = _duration(max(100, min(flags["collect_interval"], 5000)))
    return [{"type": "jobs", "cgroups": False, "interval": interval} | places] if places else []


def _counter_rows(text: str) -> list[str]:
    """Return the lines of a counters file that are neither blank nor comments."""
    return [line for line in text.splitlines() if line.strip()[:1] not in ("", "#")]


def _fields_to_watch(
    counters: Path | str | None, source: str, needs_instances: bool
) -> tuple[list[str], list[str], list[str]]:
    """Return the fields that the counters need, the counters' names in DCGM, and warnings."""
    place = "the ConfigMap of -m" if isinstance(counters, str) else counters
    if isinstance(place, Path) and place.exists() and not (place.is_file() or place.is_dir()):
        raise GpustreamError(f"{place}: the counters must be in a file, which can be read again")
    try:
        if isinstance(counters, str):
            rows, skipped = counters_file.parse(counters)
        else:
            rows, skipped = counters_file.read(counters)
    except ValueError as error:
        raise GpustreamError(f"{place}: {error}") from None
    fields, warnings = [], list(skipped)
    for row in (row for row in rows if row.field_name):
        if row.is_equivalent:
            # Only a host engine of 4.7 has the fields in base units, but every version has the
            # fields that they are converted from.
            is_passed_through = source == "dcgm" and not (
                row.source in equivalents.BASE_UNITS and row.field and row.field.aliases
            )
            fields.append(row.source if is_passed_through else str(row.field_name))
        elif row.alias:  # Keep the name that the file uses, so that the log uses it too.
            fields.append(row.name if lookup.find(row.name) else row.alias.names[0])
        elif source == "dcgm" or row.source in counters_file.EXPORTERS_OWN:
            fields.append(str(row.field_name))
        elif meant := lookup.misspelt_dcgm_name(row.source):
            warnings.append(f"{row.name} is not served: did you mean {meant}?")
        else:
            warnings.append(f"{row.name} is not served: it takes a host engine, with -r")
    if not fields and all(row.field_name for row in rows):
        raise GpustreamError(
            "\n".join([f"{place}: it names no counter that can be served", *warnings[:20]])
        )
    if needs_instances and not counters_file.finds_instances(rows):
        fields.append(counters_file.INSTANCE_FIELD)
    return list(dict.fromkeys(fields)) or ["up"], [row.source for row in rows], warnings


def _least_interval(fields: list[str], source: str) -> tuple[int, str]:
    """Return these fields' shortest interval in milliseconds, and words that say why, if any."""
    try:
        lookup.check_interval(lookup.expand(fields, str), SHORTEST_INTERVAL, [source])
    except ValueError:
        return round(LEAST_PROFILING_INTERVAL * 1000), " with profiling fields"
    return round(SHORTEST_INTERVAL * 1000), ""


def _parse_devices(text: str) -> tuple[str, list[int] | None]:
    """Parse the value of `-d` into its letter, and the indexes of the GPUs if it lists any."""
    letter, colon, numbers = text.partition(":")
    if letter in ("f", "g", "i") and not colon:
        return letter, None
    if letter == "i":
        raise GpustreamError(f"-d {text}: those are DCGM's own ids, which gpustream cannot know")
    if letter == "g" and _RANGES.fullmatch(numbers):
        ranges = [list(map(int, part.split("-"))) for part in numbers.split(",")]
        if all(ends[0] <= ends[-1] for ends in ranges):
            indexes = [index for ends in ranges for index in range(ends[0], ends[-1] + 1)]
            return letter, indexes[:1024]
    raise GpustreamError(f"-d {text}: expected f, g, i, or GPUs such as g:0,2-3")


def _duration(milliseconds: int) -> str:
    return format_duration(milliseconds / 1000)


def _listen_address(text: str) -> str:
    try:
        return str(parse_address(text))
    except ValueError as error:
        raise GpustreamError(f"-a {text}: {error}") from None


def _remote_host(address: str) -> str | None:
    """Return the host of `-r`, to label the series with, unless it is local or NODE_NAME is set."""
    host = re.sub(r":[0-9]+$", "", address).strip("[]")
    is_here = host[:1] in "/" or host in ("localhost", "127.0.0.1", "::1")
    return None if is_here or os.environ.get("NODE_NAME") else host


def _tls(name: str | None) -> dict[str, Path] | None:
    """Translate `--web-config-file` into the sink's `tls` options.

    A setting that gpustream does not implement is refused, since ignoring it would weaken security.
    """
    if not name:
        return None
    try:
        settings = yaml.load(read_small_text(Path(name)), yaml.BaseLoader) or {}
    except (yaml.YAMLError, RecursionError):
        # The parser's message is left out, because it could quote a password's hash.
        raise GpustreamError(f"{name}: it is not valid YAML") from None
    except ValueError as error:
        raise GpustreamError(f"{name}: {error}") from None
    tls = settings.pop("tls_server_config", None) or {} if isinstance(settings, dict) else None
    if not isinstance(tls, dict) or not all(
        isinstance(tls.get(key, ""), str) for key in _TLS_FILES
    ):
        raise GpustreamError(f"{name}: expected tls_server_config, with cert_file and key_file")
    clients = "RequireAndVerifyClientCert" if tls.get("client_ca_file") else "NoClientCert"
    usual = {"client_auth_type": clients, "min_version": "TLS12"}
    others = [
        key for key, value in tls.items() if key not in _TLS_FILES and value != usual.get(key)
    ]
    if tls.get("client_ca_file") and "client_auth_type" not in tls:
        others.append(f"client_ca_file without client_auth_type: {clients}")
    if others := [*(key for key, value in settings.items() if value), *others]:
        advice = ""
        if "basic_auth_users" in others:
            advice = "; a pipeline's `prometheus` sink takes a token"
        raise GpustreamError(f"{name}: gpustream does not implement {', '.join(others)}{advice}")
    return {
        option: Path(name).parent / tls[key] for key, option in _TLS_FILES.items() if tls.get(key)
    } or None
