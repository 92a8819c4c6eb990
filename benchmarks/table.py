"""Rewrites one case's rows in the table of docs/benchmarks.md.

The page itself holds the figures, between two markers. Below the table is a list that says which
machine each case last ran on, since the cases need not all be run together.
"""

import os
import platform
import re
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs/benchmarks.md"
START, END = "<!-- `make bench` writes from here. -->\n", "<!-- `make bench` writes to here. -->\n"
_HEADER = "| Case | Measures | Figure | Target |\n|---|---|---|---|\n"
_KEPT = " (from an earlier run)"


def this_machine():
    """Return the processor and the Python that the benchmarks run on, in a few words."""
    info = dict(re.findall(r"^(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    cores = f"{len(os.sched_getaffinity(0))} {info.get('model name', platform.machine())} cores"
    if "cpu family" in info:  # A virtual machine gives several generations the same name.
        cores += f" (family {info['cpu family']}, model {info['model']})"
    return f"{cores}, Python {platform.python_version()}"


def with_case(page, case, figures, machine):
    """Return the page with these figures in place of the case's old ones.

    A figure that could not be measured keeps its old value, which is marked as such.
    """
    before, rest = page.split(START)
    generated, after = rest.split(END)
    rows, machines = _parse(generated)
    old = {row[0]: row for row in rows.get(case, ())}
    rows[case], machines[case] = [], machine
    for figure in figures:
        if figure.value is not None:
            target = figure.target if figure.is_met else f"{figure.target}. **Missed**"
            rows[case].append((figure.measures, figure.value, target))
        elif figure.measures in old:
            measures, value, target = old[figure.measures]
            rows[case].append((measures, value.removesuffix(_KEPT) + _KEPT, target))
    return before + START + _render(rows, machines) + END + after


def _parse(text):
    """Return each case's rows, and each case's machine."""
    rows, machines, case = {}, {}, None
    for line in text.replace(_HEADER, "").splitlines():
        if line.startswith("|"):
            name, *cells = (cell.strip() for cell in line.split("|")[1:-1])
            case = name.strip("`") or case
            rows.setdefault(case, []).append(tuple(cells))
        elif found := re.fullmatch(r"- Measured on (.*): (`.*)\.", line):
            machines |= dict.fromkeys(re.findall(r"`(.*?)`", found[2]), found[1])
    return rows, machines


def _render(rows, machines):
    lines, cases_by_machine = [], {}
    for case, its_rows in rows.items():
        cases_by_machine.setdefault(machines[case], []).append(f"`{case}`")
        for number, cells in enumerate(its_rows):
            lines.append(f"| {'' if number else f'`{case}`'} | {' | '.join(cells)} |\n")
    lines.append("\n")
    for machine, cases in cases_by_machine.items():
        lines.append(f"- Measured on {machine}: {', '.join(cases)}.\n")
    return f"\n{_HEADER}{''.join(lines)}\n"
