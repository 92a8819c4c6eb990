"""Streams of records with jobs in them, and an agent that counts jobs."""

import json
import os
import time

from gpustream.jobs.job_events import job_start, job_stop, job_tags
from gpustream.runtime.chain import TransformChain
from gpustream.runtime.steps import Advance
from tests.support.agent import gpustream, json_lines
from tests.support.records import at, transform

LOAD = {"power_watts": 400, "gpu_util_percent": 75, "memory_used_bytes": 20 << 30}


def started(seconds, job, devices="all", origin="command", attempt=None, **about):
    return job_start(at(seconds), job_tags("n1", job, about), origin, [devices], attempt)


def stopped(seconds, job, origin="command", attempt=None):
    return job_stop(at(seconds), job_tags("n1", job, {}), origin, origin == "command", attempt)


def run(records, *transforms, is_sorted=False):
    """As a replay does it, a record at a time."""
    chain, output = TransformChain(list(transforms) or [transform("{type: jobs}")]), []
    for record in records if is_sorted else sorted(records, key=lambda record: record.time_us):
        times = {"n1": record.time_us - 1} if record.kind == "sample" else {}
        output += chain.process([record], Advance(times))
    return output


def ended(output):
    """The values of each job that has ended, by its id."""
    finals = [r for r in output if r.kind == "job" and r.values["state"] == "ended"]
    assert len(finals) == len({record.tags["id"] for record in finals})
    return {record.tags["id"]: record.values for record in finals}


def start_agent(start, source=None, sources=(), sinks=(), **options):
    source = source or {"type": "simulated", "count": 4, "values": LOAD}
    agent = start(
        state_dir="state",
        sources=[{"interval": "100ms"} | source, *sources],
        transforms=[{"type": "jobs"} | options, {"type": "health"}],
        sinks=[{"type": "stdout", "flush_interval": "0"}, *sinks],
    )
    agent.wait_for_samples(8)
    return agent


def job(*arguments):
    done = gpustream("job", arguments[0], "--json", *arguments[1:])
    assert done.returncode == 0, done.stderr
    return json_lines(done.stdout)


def finals(agent):
    return [record for record in agent.records("job") if record["values"]["state"] == "ended"]


def billed(**variables):
    """Return the tags of each device that `job run` bills a command for in this environment."""
    done = gpustream("job", "run", "--json", "true", env=os.environ | variables)
    bill = "".join(line for line in done.stderr.splitlines(True) if line.startswith("{"))
    return [row["tags"] for row in json_lines(bill)[1:]]


def leave_note(inbox, verb, seconds_ago, job_id, boot_id=None, **request):
    """As a hook does when the agent does not answer."""
    note = {"v": 1, "verb": verb, "time_us": int((time.time() - seconds_ago) * 1e6)}
    note |= {"request": {"job_id": job_id, **request}, "boot_id": boot_id}
    (draft := inbox / os.urandom(12).hex()).write_text(json.dumps(note))
    draft.rename(draft.with_suffix(".json"))
