"""`python -m benchmarks [NAME...]`: prints each figure beside its target, and fails on a miss."""

import os
import sys
import tempfile

from benchmarks import encoder, faults, history, influxdb3, node, relay, scrape, soak, startup

BENCHMARKS = {
    "encoder": encoder.measure,
    "startup": startup.measure,
    "node": node.measure_cost,
    "node-amd": node.measure_amd_cost,
    "all": node.measure_all,
    "jobs": node.measure_jobs,
    "fast": node.measure_pace,
    "peers": node.measure_peers,
    "relay": relay.measure,
    "rules": relay.measure_rules,
    "scale": relay.measure_scale,
    "influxdb3": influxdb3.measure,
    "scrape": scrape.measure_cost,
    "scrapers": scrape.measure_crowd,
    "exporter": scrape.measure_memory,
    "latency": faults.measure_latency,
    "storm": faults.measure_storm,
    "scan": faults.measure_scan,
    "cycle": history.measure_cycle,
    "recording": history.measure_recording,
    "soak": soak.measure,
}

# So that no agent of a benchmark is taken for this node's own.
runtime = tempfile.TemporaryDirectory()
os.environ["GPUSTREAM_RUNTIME_DIR"] = runtime.name
missed = False
for name in sys.argv[1:] or BENCHMARKS:
    for what, figure, met in BENCHMARKS[name]():
        verdict = {True: "ok", False: "MISSED", None: ""}[met]
        print(f"{name:10}{what:58}{figure:>24}  {verdict}", flush=True)
        missed |= met is False
runtime.cleanup()
sys.exit(missed)
