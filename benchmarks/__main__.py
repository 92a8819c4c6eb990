"""Runs benchmark cases, prints each figure, and writes the table in docs/benchmarks.md.

The exit status is 1 if any figure misses its target.
"""

import argparse
import os
import sys
import tempfile

from benchmarks import (
    encoder,
    faults,
    handover,
    history,
    influxdb3,
    job_faults,
    node,
    relay,
    replay,
    scrape,
    server,
    soak,
    startup,
    table,
)

CASES = {
    "node": node.measure_cost,
    "node-amd": node.measure_amd_cost,
    "all": node.measure_all,
    "jobs": node.measure_jobs,
    "fast": node.measure_pace,
    "peers": node.measure_peers,
    "relay": relay.measure,
    "rules": relay.measure_rules,
    "scale": relay.measure_scale,
    "handover": handover.measure,
    "server": server.measure_nodes,
    "history": server.measure_history,
    "page": server.measure_delay,
    "stalls": job_faults.measure,
    "replay": replay.measure,
    "influxdb3": influxdb3.measure,
    "scrape": scrape.measure_cost,
    "scrapers": scrape.measure_crowd,
    "exporter": scrape.measure_memory,
    "latency": faults.measure_latency,
    "storm": faults.measure_storm,
    "scan": faults.measure_scan,
    "soak": soak.measure,
    "cycle": history.measure_cycle,
    "recording": history.measure_recording,
    "startup": startup.measure,
    "encoder": encoder.measure,
}


def run_case(name):
    """Run one case, print its figures as they come, and return them."""
    figures = []
    for figure in CASES[name]():
        figures.append(figure)
        verdict = ""
        if figure.target and figure.value:
            verdict = f"  [{figure.target}: {'ok' if figure.is_met else 'MISSED'}]"
        value = figure.value or "not measured; set TELEGRAF"
        print(f"{name:10}{figure.measures}: {value}{verdict}", flush=True)
    return figures


def main():
    """Run the cases on the command line, and return whether any figure missed its target."""
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; default: all")
    parser.add_argument("--no-write", action="store_true", help="leave docs/benchmarks.md as it is")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"there is no case called {unknown[0]}; choose from {', '.join(CASES)}")
    has_missed = False
    with tempfile.TemporaryDirectory() as runtime:
        # No agent of a benchmark must be taken for this node's own.
        os.environ["GPUSTREAM_RUNTIME_DIR"] = runtime
        for name in arguments.cases or CASES:
            figures = run_case(name)
            has_missed |= not all(figure.is_met for figure in figures)
            if not arguments.no_write:
                page = table.PAGE.read_text()
                table.PAGE.write_text(table.with_case(page, name, figures, table.this_machine()))
    return has_missed


if __name__ == "__main__":
    sys.exit(main())
