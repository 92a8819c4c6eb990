"""Implements the `gpustream` dialect, which serves every field under its own name and unit."""

from collections import Counter
from functools import lru_cache

from gpustream.fields.internal import CYCLE_FIELDS, INTERNAL_COUNTERS, INTERNAL_FIELDS
from gpustream.fields.lookup import described
from gpustream.formats.prometheus.dialect import Dialect, ScrapeInput
from gpustream.formats.prometheus.text import Page, labels, safe_name
from gpustream.records import JOB_TAGS, SEVERITIES, SLICES, job_tags_in

SILENCED_TAGS = {"silenced": "true"}
"""These tags are added to an alert that a silence covers, so that a rule can leave it out."""
# These tags are labels only of `gpustream_device_info`. They do not identify a series, and for a
# lost GPU they may be unknown.
_DESCRIPTIVE = ("model", "pci", "serial")
_DERIVED = {
    "rate": "Increase per second of",
    "derivative": "Change per second of",
    "min": "Least in its window of",
    "max": "Greatest in its window of",
}


class Native(Dialect):
    """This dialect serves each numeric field as `gpustream_<field>`, with the tags as labels."""

    def write(self, page: Page, present: ScrapeInput) -> None:
        self.write_devices(page, present)
        write_events(page, present)
        write_alerts(page, present)

    def write_devices(self, page: Page, present: ScrapeInput) -> None:
        info = page.family("gpustream_device_info", "gauge", "A device's names and versions")
        families: dict[str, dict[str, object]] = {}
        for sample in present.samples:
            label_text, texts = _labels(sample.tags), {}
            for name, value in sample.values.items():
                if isinstance(value, str):
                    texts[name] = value
                    continue
                if (family := families.get(name)) is None:
                    family = families[name] = page.family(*_metric(name))
                family[label_text] = value
            if sample.tags["entity"] in ("gpu", "nvswitch", *SLICES):
                info[labels(texts | sample.tags)] = 1
        self._write_jobs(page, present)

    def _write_jobs(self, page: Page, present: ScrapeInput) -> None:
        info = page.family("gpustream_job_info", "gauge", "1 for each device that a job holds")
        holders = present.holders()
        if not holders:
            return
        for tags in (sample.tags for sample in present.samples):
            for job in holders.get((tags["host"], tags["id"]), ()):
                job_tags = dict.fromkeys(JOB_TAGS, "") | job_tags_in(job.tags)
                info[_labels(tags | job_tags | {"job_ids": ""})] = 1


def write_events(page: Page, present: ScrapeInput) -> None:
    """Add the count of each kind of event, and the time of the last, to the page."""
    counts = page.family("gpustream_events_total", "counter", "Events since the agent started")
    times = page.family(
        "gpustream_last_event_timestamp_seconds", "gauge", "When such an event last came"
    )
    for key, total in present.tally.totals.items():
        label_text = _labels(total.latest.tags)
        counts[label_text], times[label_text] = present.count(key), total.latest.time_us / 1e6


def write_alerts(page: Page, present: ScrapeInput, with_counts: bool = True) -> None:
    """Add the firing alerts, their count by severity and whether the agent is blind.

    The other dialects use this too, since the programs that they imitate have no alerts.
    """
    firing = page.family("gpustream_alert", "gauge", "1 for each alert that is firing")
    for alert in present.alerts:
        firing[_labels(alert.tags | {"action": str(alert.values.get("action", ""))})] = 1
    counts = page.family("gpustream_alerts", "gauge", "How many alerts are firing")
    found = Counter(alert.tags.get("severity") for alert in present.alerts)
    for severity in SEVERITIES if with_counts else ():
        counts[labels({"severity": severity})] = found[severity]
    if present.is_blind is not None:
        about = "1 while a fault could be going unnoticed"
        page.family("gpustream_blind", "gauge", about)[""] = int(present.is_blind)


def _labels(tags: dict[str, str]) -> str:
    """Return a series' labels, which are its tags without the descriptive ones."""
    return labels({tag: text for tag, text in tags.items() if tag not in _DESCRIPTIVE})


@lru_cache(maxsize=4096)
def _metric(name: str) -> tuple[str, str, str]:
    """Return the name, Prometheus type and help text of a field's metric."""
    base, _, suffix = name.rpartition("_")
    if field := described(name):
        kind, about = "counter" if field.nature == "counter" else "gauge", field.description
    elif name in INTERNAL_FIELDS:
        kind, about = "counter" if name in INTERNAL_COUNTERS else "gauge", f"The agent's {name}"
    elif name in CYCLE_FIELDS:
        kind, about = "gauge", f"The workload's {name}"
    elif suffix in _DERIVED:
        kind, about = "gauge", f"{_DERIVED[suffix]} {base}"
    else:
        kind, about = "untyped", f"{name}, from outside the catalog"
    return f"gpustream_{safe_name(name)}{'_total' if kind == 'counter' else ''}", kind, about
