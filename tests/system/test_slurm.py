import os

import pytest
from pytest import approx

from tests.support.jobs import LOAD, finals, job, start_agent
from tests.support.waiting import eventually
from tests.system import slurm as rig


@pytest.fixture
def slurm(tmp_path_factory):
    if not rig.is_possible():
        pytest.skip("a network namespace needs root")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "gpustream.env").write_text(
        f"GPUSTREAM_SOCKETS='{os.environ['GPUSTREAM_RUNTIME_DIR']}/*.sock'\n"
        f"GPUSTREAM_INBOX={folder}/none\nGPUSTREAM_PROCFS={folder}/none\n"
    )
    with rig.Slurm(folder) as cluster:
        yield cluster


def test_each_job_gives_one_final_record_with_its_own_gpus(slurm, start):
    agent = start_agent(start, {"type": "simulated", "count": 6, "values": LOAD})

    def submit(gpus, script):
        return slurm.run(
            "sbatch", "--parsable", *[f"--gres=gpu:{gpus}"] * bool(gpus), "--wrap", script
        )

    cancelled = submit(3, "sleep 600")
    agent.wait_for(lambda: job("list"))
    finished, _ = submit(1, "sleep 2; exit 3"), submit(0, "true")
    agent.wait_for(lambda: finals(agent))
    slurm.run("scancel", cancelled)
    agent.wait_for(lambda: len(finals(agent)) == 2)
    eventually(lambda: slurm.node_state() == "idle")
    for name, indexes in ((cancelled, ["2", "3", "4"]), (finished, ["5"])):
        final, *rows = job("show", name)
        assert [row["tags"]["index"] for row in rows] == indexes
        assert (final["tags"]["user"], final["tags"]["scheduler"]) == ("root", "slurm")
        assert final["values"]["duration_seconds"] > 2
        assert final["values"]["energy_joules"] == approx(
            400 * final["values"]["gpu_seconds"], rel=0.01
        )
    assert agent.stop() == 0
    assert [final["tags"]["id"] for final in finals(agent)] == [finished, cancelled]

    slurm.run("sbatch", "--wait", "--gres=gpu:1", "--wrap", "true")
    eventually(lambda: slurm.node_state() == "idle")  # and not drained, with no agent
