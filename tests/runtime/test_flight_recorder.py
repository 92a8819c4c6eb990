"""Checks the flight recorder and `gpustream report`."""

import gzip
import os

from gpustream.formats import jsonl
from gpustream.node import now_us
from gpustream.recorder import evidence, folder, returns
from gpustream.recorder.flight_recorder import FlightRecorder
from gpustream.recorder.folder import Summary
from tests.support.agent import gpustream, json_lines
from tests.support.jobs import job
from tests.support.records import alert, sample

LINE = "NVRM: Xid (PCI:0000:2a:00): 79, pid=7, name=<script>x</script>, GPU has fallen off the bus."


def test_a_fault_is_recorded_and_reported_after_a_kill_although_the_gpu_is_lost(start, tmp_path):
    (log := tmp_path / "kern.log").touch()

    def run(*faults):
        gpus = {"type": "simulated", "count": 2, "interval": "100ms", "faults": faults}
        agent = start(
            state_dir="state",
            sources=[gpus, {"type": "kernel_log", "path": log}],
            transforms=[{"type": "jobs"}, {"type": "health"}],
            sinks=[{"type": "stdout"}],
        )
        agent.wait_for_samples(20)
        return agent

    agent, recordings = run(), tmp_path / "state/recordings"
    job("start", "4711", "--user", "ada")
    agent.wait_for_samples(4)
    assert not recordings.exists()
    log.write_text(LINE + "\n")
    [firing] = agent.wait_for(lambda: agent.records("alert"))
    assert {"power_watts", "temperature_celsius", "driver_version", "vbios_version"} <= {
        *firing["values"]
    }

    def times():
        saved = folder.summaries(recordings)
        return [
            each.time_us for summary in saved for each in folder.records(recordings, summary.name)
        ]

    agent.wait_for(lambda: max(times(), default=0) > firing["time_us"] + 500_000)
    assert min(times()) < firing["time_us"] - 500_000 and len(folder.summaries(recordings)) == 1
    agent.process.kill()
    agent.process.wait()
    run({"gpu": 1, "lost": True})
    path = tmp_path / "report.html"
    for name in ("1", firing["values"]["alert_id"][:6], firing["tags"]["serial"]):
        assert gpustream("report", name, "-o", path).returncode == 0
        html = path.read_text()
        wanted = [
            "around the fault",
            firing["tags"]["serial"],
            "4711",
            "fallen off the bus",
            "Power, W",
        ]
        assert [
            text for text in (*wanted, "row_remap_failed", "Field Diagnostic") if text not in html
        ] == []
        assert "<script" not in html and "src=" not in html and "href=" not in html
    records = json_lines(gpustream("report", "1", "--json").stdout)
    assert {each["kind"] for each in records} == {"sample", "event", "alert", "job"}
    assert (
        gpustream("report", "0", "-o", path).returncode == 0
        and "No alert is firing" in path.read_text()
    )
    assert "knows no GPU" in gpustream("report", "9", "-o", path).stderr


def test_the_cap_deletes_the_oldest_recordings_and_those_of_critical_alerts_last(tmp_path):
    (tmp_path / "reports").mkdir()
    (tmp_path / "mine.html").write_text("This is not the recorder's to delete.")
    for number, severity in enumerate(("critical", "warning", "warning", "warning"), start=1):
        name = f"20260101T000000Z-{number}"
        folder.append(tmp_path, Summary(name, [alert(0, severity)]), [os.urandom(10_000)])
        folder.trim(tmp_path, 35_000, name)
    assert [each.name[-1] for each in folder.summaries(tmp_path)] == ["1", "3", "4"]
    assert len(list(tmp_path.iterdir())) == 8


def test_a_recording_that_a_crash_has_cut_short_is_read_up_to_the_cut(tmp_path):
    members = [gzip.compress(jsonl.encode_lines([sample(second, up=1)])) for second in range(3)]
    folder.append(tmp_path, Summary("1", [alert(0)]), [*members[:2], members[2][:20]])
    assert list(folder.records(tmp_path, "1")) == [sample(0, up=1), sample(1, up=1)]


def test_only_the_vendors_flags_and_repeated_faults_make_a_candidate_for_return():
    assert (
        returns.grounds({"row_remap_pending": 1, "remapped_rows_uncorrectable": 3}, [alert(0)] * 2)
        == []
    )
    assert len(returns.grounds({"row_remap_failed": 1}, [alert(0)] * 3)) == 2


async def test_a_flood_of_kernel_lines_does_not_push_out_the_faults_own(tmp_path):
    recorder = FlightRecorder("n1", list)
    recorder.folder, recorder.most_bytes = tmp_path, 10**7
    recorder.kernel_lines.append((now_us(), LINE.encode()))
    recorder.note_alert(alert(0), "")
    recorder.kernel_lines.extend((now_us(), b"noise %d" % number) for number in range(900))
    await recorder._save()
    [summary] = folder.summaries(tmp_path)
    assert (summary.kernel_lines[0][1], summary.kernel_lines[-1][1]) == (LINE, "noise 899")


def test_a_long_recording_is_thinned_evenly_and_keeps_each_last_sample():
    kept = evidence._thinned(sample(t, gpu, up=1) for t in range(5002) for gpu in range(8))
    times = [[each.time_us for each in kept if each.tags["index"] == str(n)] for n in range(8)]
    assert 3000 < len(kept) < 6100 and times == [times[0]] * 8
    assert (times[0][0], times[0][-1]) == (sample(0).time_us, sample(5001).time_us)
