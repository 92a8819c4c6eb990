"""Checks that the on-call guide has an entry for each default alert, which agrees with the code."""

import ast
import inspect
import re
from collections import defaultdict
from typing import get_args

import pytest

from gpustream import records
from gpustream.alerts.agent_alerts import AgentAlerts
from gpustream.alerts.conditions.diagnosis import DiagnosisRule
from gpustream.faults import catalog
from gpustream.records import AGENT_RULES, Action, Severity
from gpustream.transforms.health.options import HealthOptions
from gpustream.transforms.jobs import alerts as job_alerts
from gpustream.transforms.jobs.options import JobsOptions
from tests.guides.walkthrough import GUIDES
from tests.support.jobs import run
from tests.support.prerequisites import ROOT
from tests.support.records import sample, transform

PAGE = (GUIDES / "on-call.md").read_text()
RULES = {rule.name: rule for rule in (*HealthOptions().tuned(), *job_alerts._rules(JobsOptions()))}
OF_PORTS = {"port_down": ["critical", "warning"]} | {
    f"port_{kind}": ["warning"] for kind in ("flapping", "errors", "slow")
}
"""tests/sources/test_rdma.py sees these severities."""

# Some rules choose their severity and action as they fire. These readings reach each such choice.
FAULTY_READINGS = [
    *({"recovery_action": number} for number in range(1, 10)),
    *({"fabric_state": state, "interconnect_links_up": 18} for state in (1, 2, 4)),
    *({"fabric_state": 3, "fabric_health_mask": 1 << bit} for bit in range(16)),
    {"interconnect_links_up": 17, "interconnect_links_down": 1},
    {"sram_threshold_exceeded": 1},
    {"memory_unrepairable": 1},
    {"retired_pages": 64, "retired_pages_limit": 64},
    {"ras_eeprom_valid": 0},
    {"channel_repair_pending": 1},
    {"tpc_repair_pending": 1},
    {"page_retirement_pending": 1},
    {"ecc_uncorrectable_errors": 1},
]


def entries():
    """Return the text of each rule's entry. One entry can be for several rules."""
    found = re.findall(r"^### (`.*`)\n((?:(?!#).*\n)*)", PAGE.partition("\n## Alerts ")[2], re.M)
    return {name: text for heading, text in found for name in re.findall(r"`(\w+)`", heading)}


def outcomes_of_events(rule):
    """Return the severity and action of each code for which an event rule fires."""
    meanings = dict(catalog.table().get(rule.event, {}))
    if rule.event in ("xid", "sxid") or not meanings:
        meanings["unknown"] = catalog.UNKNOWN
    return {
        (for_code.severity or meaning.severity, for_code.action or meaning.action)
        for code, meaning in meanings.items()
        if (for_code := rule.for_code(code))
        if records.SEVERITIES.index(meaning.severity)
        >= records.SEVERITIES.index(for_code.min_severity or "info")
    }


def outcomes_of_faulty_readings():
    outcomes = defaultdict(set)
    for values in FAULTY_READINGS:
        samples = [sample(seconds, up=1, **values) for seconds in range(0, 330, 5)]
        for record in run(samples, transform("{type: health}")):
            if record.kind == "alert":
                outcomes[record.tags["rule"]].add(
                    (record.tags["severity"], record.values["action"])
                )
    return outcomes


def outcomes_of_the_agents_reports():
    """Find the severities in the source, since these rules are calls of `report` and not data."""
    default = inspect.signature(AgentAlerts.report).parameters["severity"].default
    outcomes = defaultdict(set)
    for path in ROOT.glob("gpustream/runtime/**/*.py"):
        for function in ast.walk(ast.parse(path.read_text())):
            if not isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
                continue
            for call in ast.walk(function):
                match call:
                    case ast.Call(ast.Attribute(attr="report"), [ast.Name(constant), *arguments]):
                        severities = {default}
                        if arguments[2:] or any(key.arg == "severity" for key in call.keywords):
                            severities = severities_named_in(function)
                        rule = getattr(records, constant, None)
                        outcomes[rule] |= {(severity, "none") for severity in severities}
    return outcomes


def severities_named_in(function):
    constants = {node.value for node in ast.walk(function) if isinstance(node, ast.Constant)}
    return constants & set(get_args(Severity))


@pytest.fixture(scope="module")
def outcomes():
    """Return every severity and action that each default rule's alerts can have."""
    outcomes = outcomes_of_faulty_readings() | outcomes_of_the_agents_reports()
    for name, rule in RULES.items():
        if name in OF_PORTS:
            outcomes[name] = {(severity, "none") for severity in OF_PORTS[name]}
        elif rule.event:
            outcomes[name] |= outcomes_of_events(rule)
        elif not isinstance(rule, DiagnosisRule):
            outcomes[name].add((rule.severity or "warning", rule.action or "none"))
    return outcomes


def test_the_entries_are_those_of_the_default_rules():
    assert entries().keys() == {*RULES, *AGENT_RULES}


@pytest.mark.parametrize("rule", [*RULES, *AGENT_RULES])
def test_an_entry_is_complete_and_has_its_rules_severities_and_actions(rule, outcomes):
    entry = entries()[rule]
    [(severities, actions)] = re.findall(r"^Severity: (.*)\. Action: (.*)\.$", entry, re.M)
    assert set(re.split(", | or ", severities)) == {severity for severity, _ in outcomes[rule]}
    assert set(re.findall(r"`(\w+)`", actions)) == {action for _, action in outcomes[rule]}
    parts = re.findall(r"^- \*\*(.*?)\.\*\* \S", entry, re.M)
    assert parts == ["What it means", "What to do", "How it ends"]


@pytest.mark.parametrize("action", get_args(Action))
def test_each_action_has_its_steps(action):
    assert f"\n### `{action}`\n" in PAGE.partition("\n## Alerts ")[0]
