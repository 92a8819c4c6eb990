"""Links each of gpustream's own alerts to its entry in the on-call guide."""

from functools import cache

from gpustream.records import AGENT_RULES, HOST_SILENT, JOB_STALLED, JOB_STRAGGLER, Record

DEFAULT_GUIDE = "docs/guides/on-call.md"
_JOB_RULES = ("job_idle", "job_gpu_idle", "xid_across_jobs", "jobs_uncounted", "job_gpu_unknown")


@cache
def rules_with_entries() -> frozenset[str]:
    """Return the rules that the guide has entries for. Each entry's anchor is its rule's name."""
    from gpustream.alerts.defaults import DEFAULT_RULES, HUNG, MISSING
    from gpustream.alerts.port_rules import RDMA_SOURCE_RULES

    of_health = (rule.name for rule in (*DEFAULT_RULES, *RDMA_SOURCE_RULES, HUNG, MISSING))
    others = HOST_SILENT, JOB_STALLED, JOB_STRAGGLER, *_JOB_RULES, *AGENT_RULES
    return frozenset((*of_health, *others))


def with_runbook(alert: Record, guide: str) -> Record:
    """Return the alert with a link into the guide, unless it has a runbook or there is no entry."""
    rule = alert.tags.get("rule")
    if "runbook_url" in alert.values or rule not in rules_with_entries():
        return alert
    return alert.with_values(alert.values | {"runbook_url": f"{guide}#{rule}"})
