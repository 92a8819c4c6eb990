"""Implements the `dcgm` dialect, with dcgm-exporter's names, units and labels."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from gpustream.faults.catalog import UNKNOWN, fault_info
from gpustream.fields import equivalents, outside
from gpustream.fields.catalog import CLOCK_EVENT_BITS
from gpustream.formats.prometheus import dcgm_health
from gpustream.formats.prometheus.counters import (
    CLOCK_EVENTS_COUNT,
    CLOCK_EVENTS_TOTAL,
    HEALTH_STATUS,
    INSTANCE_FIELD,
    XID_COUNT,
    XID_TOTAL,
    Counter,
    finds_instances,
)
from gpustream.formats.prometheus.dialect import Dialect, ScrapeInput
from gpustream.formats.prometheus.tally import Tally, count_of
from gpustream.formats.prometheus.text import Page, labels
from gpustream.records import POD_LABEL_PREFIX, SLICES, Record, Series, Value

# The fields of DCGM with these ids are doubles. Its other numbers are integers.
_DOUBLES = {155, 157, *range(160, 165), 254, *range(1001, 1009), *range(1013, 1017), 1216, 1218}
_POD_TAGS = ("container", "namespace", "pod")
_OLD_POD_LABELS = ("container_name", "pod_namespace", "pod_name")
_ADDED_LABELS: tuple[str, ...] = (
    "xid",
    "clock_event",
    "window_size_in_ms",
    "err_code",
    "err_msg",
    "simulated",
)
_ADDED_LABELS += ("health_watch", "health_error_code")
_COUNTED_BY = {XID_COUNT: "xid", CLOCK_EVENTS_COUNT: "clock_event"}


class Style(NamedTuple):
    """This holds the settings that mirror dcgm-exporter's flags. `DcgmStyle` documents them."""

    hostname_label: Literal["Hostname", "hostname", "none"]
    old_namespace: bool
    replace_blanks: bool
    devices: Literal["f", "g", "i"]
    windows: dict[str, float]
    """This gives the window, in seconds, of the Xid count and of the clock event count."""
    pod_uid: bool = False


class _Device(NamedTuple):
    """This is a GPU, instance, switch or link, for which each counter has one series."""

    labels: dict[str, str]
    values: dict[str, Value]
    series: Series
    """The device's events are counted under this series. For an instance, that is its GPU's."""
    links: dict[int, dict[str, Value]]
    ids: tuple[str, ...] = ()
    """A job that holds any of these ids holds the device."""


class Dcgm(Dialect):
    """This dialect serves the rows of a counters file as dcgm-exporter would."""

    def __init__(self, counters: tuple[Counter, ...], style: Style) -> None:
        self._counters, self._style = counters, style
        self._label_rows = sorted(row for row in counters if row.kind == "label")
        self._windows = {row.source for row in counters} & style.windows.keys()
        self._last_labels: dict[Series, dict[str, str]] = {}
        self._counts_onsets = any(row.source == CLOCK_EVENTS_TOTAL for row in counters)

    def fields(self) -> dict[str, str]:
        needed = {row.field_name: row.name for row in reversed(self._counters) if row.field_name}
        if self._style.devices == "i" and not finds_instances(self._counters):
            needed[INSTANCE_FIELD] = f"{INSTANCE_FIELD}, by which instances are found"
        return needed

    def observe(self, record: Record, tally: Tally, now: float) -> None:
        name, keys = XID_COUNT, {}
        if record.kind == "event" and record.tags.get("event") == "xid":
            keys = {record.tags.get("code", ""): count_of(record)}
        elif isinstance(mask := record.values.get("clock_event_reasons"), int):
            name = CLOCK_EVENTS_COUNT
            keys = {reason: 1 for reason, bit in CLOCK_EVENT_BITS.items() if mask & bit}
            if self._counts_onsets:
                tally.onsets.add(record.series, set(keys))
        if keys and name in self._windows:
            tally.window(name, self._style.windows[name]).add(record.series, now, keys)

    def problem(self, samples: list[Record]) -> str | None:
        if self._style.devices != "i" or any(sample.tags["entity"] in SLICES for sample in samples):
            return None
        # A GPU that is down may have instances, and `/health` reports that already.
        states = [sample.values.get("up") for sample in samples if sample.tags["entity"] == "gpu"]
        if not states or 0 in states:
            return None
        return "`devices: i` (-d i) serves only MIG instances and partitions, and no GPU has any"

    def write(self, page: Page, present: ScrapeInput) -> None:
        devices = list(self._with_jobs(self._devices(present.samples), present.holders()))
        labelled = [(device, labels(device.labels)) for device in devices]
        for row in (row for row in self._counters if row.kind != "label"):
            family = page.family(row.name, row.kind, row.about)
            if row.source in _COUNTED_BY:
                family.update(self._counts(row.source, devices, present))
            elif row.source in (XID_TOTAL, CLOCK_EVENTS_TOTAL):
                family.update(_totals(row.source, devices, present))
            elif row.source == HEALTH_STATUS:
                family.update(_health(devices, present.alerts))
            elif outside.event_for(row.source):
                family.update(_last_codes(row, devices, present.tally))
            else:
                for device, label_text in labelled:
                    if (text := _text(row, device, is_label=False)) is not None:
                        family[label_text] = text

    def _with_jobs(
        self, devices: Iterator[_Device], holders: dict[tuple[str, str], list[Record]]
    ) -> Iterator[_Device]:
        """Yield the devices with the labels of the jobs that hold them.

        As in dcgm-exporter, a device that several jobs share is yielded once for each job.
        """
        names = _OLD_POD_LABELS if self._style.old_namespace else _POD_TAGS
        for device in devices:
            jobs = [
                job.tags
                for device_id in device.ids
                for job in holders.get((device.series[0], device_id), ())
            ]
            for tags in jobs:
                pod_labels = {
                    name: tags.get(tag, "") for name, tag in zip(names, _POD_TAGS, strict=True)
                }
                if self._style.pod_uid:
                    pod_labels["pod_uid"] = tags.get("pod_uid", "")
                named = device.labels | (pod_labels if "pod" in tags else {"hpc_job": tags["id"]})
                yield device._replace(labels=named | _pod_labels(tags, named))
            if not jobs:
                yield device

    def _counts(
        self, name: str, devices: list[_Device], present: ScrapeInput
    ) -> Iterator[tuple[str, int]]:
        """Yield the series that count each GPU's Xids, or clock events, within the window."""
        window = present.tally.window(name, self._style.windows[name])
        size = {"window_size_in_ms": str(round(window.seconds * 1000))}
        for device in (device for device in devices if device.series[1] == "gpu"):
            counts = window.counts(device.series, present.now)
            for key, count in counts.items():
                yield labels(device.labels | size | {_COUNTED_BY[name]: key}), count
            is_known = name == XID_COUNT or "clock_event_reasons" in device.values
            if not counts and is_known:
                yield labels(device.labels | size), 0

    def _devices(self, samples: list[Record]) -> Iterator[_Device]:
        """Yield each device to serve, with the labels that rows of the type `label` add."""
        parts: dict[tuple[str, str], list[Record]] = {}
        for sample in samples:
            parent = sample.tags["host"], sample.tags.get("parent", "")
            parts.setdefault(parent, []).append(sample)
        remembered, self._last_labels = self._last_labels, {}
        for sample in samples:
            its_parts = parts.get((sample.tags["host"], sample.tags["id"]), [])
            links = {
                int(p.tags["link_id"]): p
                for p in its_parts
                if p.tags.get("link_id", "").isdecimal()
            }
            if sample.tags["entity"] == "gpu":
                found = self._of_gpu(
                    sample, its_parts, {n: link.values for n, link in links.items()}
                )
            elif sample.tags["entity"] == "nvswitch":
                found = self._of_switch(sample, links)
            else:
                continue
            for device in found:
                texts = ((row, _text(row, device, is_label=True)) for row in self._label_rows)
                more = {row.name: text for row, text in texts if text is not None}
                # A GPU that is down has no values, and its Xid must not become another series.
                if sample.values.get("up") == 0:
                    more = remembered.get(sample.series, more)
                self._last_labels[sample.series] = more
                yield device._replace(labels=device.labels | more)

    def _of_gpu(
        self, gpu: Record, parts: list[Record], links: dict[int, dict[str, Value]]
    ) -> Iterator[_Device]:
        """Yield a GPU, or its instances, as the `devices` setting asks."""
        style, tags = self._style, gpu.tags
        index, model = tags.get("index", ""), tags.get("model", "")
        named = {
            "gpu": index,
            "uuid" if style.old_namespace else "UUID": tags["id"],
            "pci_bus_id": _bus_id(tags.get("pci", "")),
            "device": f"{tags.get('vendor', 'nvidia')}{index}",
            "modelName": "-".join(model.split()) if style.replace_blanks else model,
        }
        slices: dict[str, tuple[str, dict[str, Value]]] = {}
        ids: dict[str, tuple[str, ...]] = {}
        for part in parts:
            if style.devices != "g" and part.tags["entity"] in SLICES:
                number = part.tags.get("gpu_instance_id") or part.tags.get("partition_id", "")
                # The label is the profile of the GPU instance, not of a compute instance in it.
                profile = part.tags.get("profile", "").rpartition("c.")[2]
                slices[number] = profile, part.values | slices.get(number, ("", {}))[1]
                ids[number] = (*ids.get(number, (tags["id"],)), part.tags["id"])
        if not slices and style.devices != "i":
            yield _Device(named | self._host(gpu), gpu.values, gpu.series, links, (tags["id"],))
        # As in dcgm-exporter, each instance repeats what only its GPU has, such as power.
        of_the_gpu = {
            name: gpu.values[name]
            for row in self._counters
            for name in (row.field_name or "", row.source)
            if name in gpu.values
            if not (row.field.slices if row.field and name == row.field.name else "_prof_" in name)
        }
        for number, (profile, values) in slices.items():
            instance = {"GPU_I_PROFILE": profile, "GPU_I_ID": number}
            yield _Device(
                named | instance | self._host(gpu),
                of_the_gpu | values,
                gpu.series,
                links,
                ids[number],
            )

    def _of_switch(self, switch: Record, links: dict[int, Record]) -> Iterator[_Device]:
        """Yield an NvSwitch, and then each of its links."""
        index, host = switch.tags.get("index", ""), self._host(switch)
        yield _Device({"nvswitch": index} | host, switch.values, switch.series, {})
        for number, link in links.items():
            named = {"nvlink": str(number), "nvswitch": f"nvswitch{index}"}
            yield _Device(named | host, link.values, link.series, {})

    def _host(self, sample: Record) -> dict[str, str]:
        """Return the labels that name a sample's host, and mark it if it is simulated."""
        label = self._style.hostname_label
        host = {} if label == "none" else {label: sample.tags["host"]}
        return host | {"simulated": sample.tags.get("simulated", "")}


def _pod_labels(tags: dict[str, str], taken: dict[str, str]) -> dict[str, str]:
    """Return a pod's labels under their own names. One whose name is taken keeps its prefix."""
    found = {}
    for tag, text in tags.items():
        if (name := tag.removeprefix(POD_LABEL_PREFIX)) != tag:
            found[tag if name in taken or name in _ADDED_LABELS else name] = text
    return found


def _health(devices: list[_Device], alerts: list[Record]) -> Iterator[tuple[str, int]]:
    """Yield a series for each health watch of each GPU."""
    for device in devices:
        host, entity, gpu = device.series
        is_up = device.values.get("up") != 0
        for watch, code, status in (
            dcgm_health.statuses(host, gpu, is_up, alerts) if entity == "gpu" else ()
        ):
            yield labels(device.labels | {"health_watch": watch, "health_error_code": code}), status


def _text(row: Counter, device: _Device, is_label: bool) -> str | None:
    """Return the device's value for this row as dcgm-exporter writes it, if it has one."""
    alias, value = row.alias, None
    if row.field:
        link = alias.link if alias else None
        values = device.values if link is None else device.links.get(link, {})
        value = values.get(row.field.name)
    if value is None:  # A `dcgm` source passes through what has no alias, in DCGM's own unit.
        alias, value = None, device.values.get(row.source)
    if value is None or (isinstance(value, str) and not is_label):
        return None
    if isinstance(value, str):
        return _bus_id(value) if row.field_name == "pci_address" else value
    if alias and alias.unit:
        value = alias.unit.from_ours(value)
    is_double = isinstance(value, float)
    if alias and alias.id != equivalents.NO_ID:
        is_double = alias.id in _DOUBLES
    return f"{value:f}" if is_double else str(round(value))


def _bus_id(address: str) -> str:
    """Return a PCI address as DCGM writes it, in upper case with an eight-digit domain."""
    return address.upper().rjust(len("00000000:00:00.0"), "0") if address else ""


def _totals(name: str, devices: list[_Device], present: ScrapeInput) -> Iterator[tuple[str, int]]:
    """Yield a series for each Xid, or each reason for holding clocks down, that has been seen."""
    counts: dict[Series, dict[str, int]] = present.tally.onsets.counts
    if name == XID_TOTAL:
        counts = {}
        for series, event, code, severity in present.tally.totals:
            if event == "xid":
                by_code = counts.setdefault(series, {})
                by_code[code] = by_code.get(code, 0) + present.count(
                    (series, event, code, severity)
                )
    label = "xid" if name == XID_TOTAL else "clock_event"
    for device in devices:
        for key, count in counts.get(device.series, {}).items():
            yield labels(device.labels | {label: key}), count


def _last_codes(row: Counter, devices: list[_Device], tally: Tally) -> Iterator[tuple[str, int]]:
    """Yield a series for each device that has had an Xid or SXid, with the latest code."""
    event = outside.event_for(row.source)
    last = {}
    for series, name, code, severity in tally.totals:
        is_its_kind = event == "xid" or (severity == "critical") != ("non_fatal" in row.source)
        if name == event and is_its_kind and code.isdecimal():
            last[series] = code
    for device in (device for device in devices if device.series in last):
        code = last[device.series]
        known = fault_info("xid", code)
        xid_labels = {
            "err_code": code,
            "err_msg": "Unknown Error" if known is UNKNOWN else known.summary,
        }
        yield labels(device.labels | xid_labels if event == "xid" else device.labels), int(code)
