import json
import resource

import psutil

from tests.support.agent import gpustream, json_lines, write_pipeline
from tests.support.records import alert, sample, write_recording


def test_two_sinks_do_not_mix_their_lines(tmp_path):
    records = [make(t) for t in range(10_000) for make in (alert, lambda t: sample(t, up=1))]
    sources = [{"type": "replay", "path": write_recording(tmp_path / "in.jsonl", records)}]
    sinks = [{"type": "stdout", "name": kind, "records": kind} for kind in ("sample", "alert")]
    done = gpustream("run", write_pipeline(tmp_path, sources=sources, sinks=sinks))
    assert len(json_lines(done.stdout)) == len(records)


def test_a_write_that_fails_part_of_the_way_spoils_no_later_line(start, tmp_path):
    agent = start(sources=[{"type": "simulated", "interval": "50ms"}], sinks=[{"type": "stdout"}])
    agent.wait_for_samples(8)
    output, process = tmp_path / "stdout", psutil.Process(agent.process.pid)
    _, most = process.rlimit(resource.RLIMIT_FSIZE)
    full = output.stat().st_size + 50_001
    process.rlimit(resource.RLIMIT_FSIZE, (full, most))
    agent.wait_for_log("File too large")
    full = output.stat().st_size  # The file may have passed the limit before that was set.
    process.rlimit(resource.RLIMIT_FSIZE, (most, most))
    assert agent.stop() == 0
    after = output.read_bytes()[full:].splitlines()
    assert {json.loads(line)["kind"] for line in after if line} == {"sample"}
    assert b"\n" in output.read_bytes()[full - 1 : full + 1]
