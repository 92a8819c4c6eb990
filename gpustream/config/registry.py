"""Finds a component's class by its `type`. Each is imported only when a pipeline uses it."""

from pkgutil import resolve_name
from typing import Literal, get_type_hints

from gpustream.component import Component
from gpustream.errors import describe
from gpustream.options import Options
from gpustream.sinks.base import Sink, View
from gpustream.sources.base import Source
from gpustream.transforms.base import Transform
from gpustream.wording import hint

Role = Literal["sources", "transforms", "sinks"]

BUILT_IN: dict[Role, dict[str, str]] = {
    "sources": {
        "auto": "gpu:GpuSource",
        "nvml": "gpu:NvmlSource",
        "amdsmi": "gpu:AmdSmiSource",
        "dcgm": "dcgm:DcgmSource",
        "simulated": "simulated:SimulatedSource",
        "kernel_log": "kernel_log.source:KernelLogSource",
        "jobs": "jobs.source:JobsSource",
        "rdma": "rdma.source:RdmaSource",
        "internal": "internal:InternalSource",
        "kafka": "kafka.source:KafkaSource",
        "server": "server:ServerSource",
        "replay": "replay:ReplaySource",
        "prometheus": "prometheus:PrometheusSource",
    },
    "transforms": {
        "rate": "rate:Rate",
        "derivative": "rate:Derivative",
        "derive": "derive:Derive",
        "threshold": "threshold:Threshold",
        "health": "health.transform:Health",
        "jobs": "jobs.transform:Jobs",
        "cycle": "cycle:Cycle",
        "aggregate": "aggregate:Aggregate",
        "filter": "filter:Filter",
    },
    "sinks": {
        "influxdb": "influxdb.sink:InfluxDb",
        "kafka": "kafka.sink:Kafka",
        "server": "server:Server",
        "prometheus": "prometheus:Prometheus",
        "remote_write": "remote_write.sink:RemoteWrite",
        "otlp": "otlp.sink:Otlp",
        "kubernetes": "kubernetes.sink:Kubernetes",
        "alertmanager": "alertmanager.sink:Alertmanager",
        "pagerduty": "pagerduty:PagerDuty",
        "webhook": "webhook.sink:Webhook",
        "stdout": "stdout:Stdout",
        "file": "file:File",
    },
}
_BASES: dict[Role, tuple[type[Component], ...]] = {
    "sources": (Source,),
    "transforms": (Transform,),
    "sinks": (Sink, View),
}


def find(role: Role, name: str) -> type[Component]:
    """Return the class for a component type, or raise ValueError with advice.

    Built-in types come first. Any other is a plugin, from the entry point group `gpustream.<role>`.
    """
    if name in BUILT_IN[role]:
        built_in: type[Component] = resolve_name(f"gpustream.{role}.{BUILT_IN[role][name]}")
        return built_in
    from importlib.metadata import entry_points  # This import is slow, and seldom needed.

    plugins = entry_points(group=f"gpustream.{role}")
    if name not in plugins.names:
        if role == "transforms" and name in ("absent", "outlier"):
            raise ValueError(f"this is a rule: put `{name}:` in the `rules` of a `threshold`")
        if role == "sinks" and name in ("slack", "teams", "discord"):
            raise ValueError(f"write `type: webhook` with `format: {name}`")
        if other := next((other for other in BUILT_IN if name in BUILT_IN[other]), None):
            raise ValueError(f"this type belongs under `{other}`")
        raise ValueError(f"unknown type; {hint(name, [*BUILT_IN[role], *sorted(plugins.names)])}")
    plugin = plugins[name]
    try:
        found = plugin.load()
    except Exception as error:
        raise ValueError(f"the plugin {plugin.value} did not load: {describe(error)}") from None
    if not (isinstance(found, type) and issubclass(found, _BASES[role])):
        base = _BASES[role][0].__name__
        raise ValueError(f"the plugin {plugin.value} is not a gpustream.plugin.{base}")
    return found


def options_class(component: type[Component]) -> type[Options]:
    """Return the class of a component's options, from the annotation of its `options`."""
    found: type[Options] = get_type_hints(component)["options"]
    return found


def is_built_in(component: Component) -> bool:
    """Return whether a component is part of gpustream, rather than a plugin."""
    return type(component).__module__.startswith("gpustream.")
