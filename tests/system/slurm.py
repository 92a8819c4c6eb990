"""Debian's Slurm on one node with fake GPUs. Its daemons bind every address, so it has a network
namespace of its own, which takes root."""

import os
import shutil
import stat
import subprocess
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.support.prerequisites import ROOT, program
from tests.support.waiting import PATIENCE, eventually

_SETTINGS = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
GresTypes=gpu,shard
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
Prolog={folder}/hooks/prolog
Epilog={folder}/hooks/epilog
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=4 Gres={gres}
PartitionName=all Nodes=n1 Default=YES PriorityTier=1
PartitionName=urgent Nodes=n1 PriorityTier=2
"""


def is_possible():
    return os.getuid() == 0 and not subprocess.run(["unshare", "--net", "true"]).returncode


class Slurm:
    """Its four GPUs are the devices 2 to 5, unless `files` has another gres.conf.

    `{folder}` in `files` and in `settings`, which are added to slurm.conf, stands for its folder.
    """

    def __init__(self, folder, gres="gpu:4", settings="", files=None):
        self.folder = folder
        self._files = {
            "slurm.conf": _SETTINGS.replace("{gres}", gres) + settings,
            "gres.conf": "Name=gpu File={folder}/nvidia[2-5]\n",
            "cgroup.conf": "CgroupPlugin=cgroup/v1\n",
            **(files or {}),
        }
        self._variables = {"PATH": "/usr/sbin:/usr/bin:/bin", "SLURM_CONF": f"{folder}/slurm.conf"}
        self._inside = []

    def __enter__(self):
        folder = self.folder
        shutil.copytree(ROOT / "deploy/slurm", folder / "hooks")
        for name, text in self._files.items():
            (folder / name).write_text(text.replace("{folder}", str(folder)))
        minors, capabilities = range(6), (12, 13, 21, 22)
        for name in (*(f"nvidia{n}" for n in minors), *(f"nvidia-cap{n}" for n in capabilities)):
            os.mknod(folder / name, stat.S_IFCHR | 0o666, os.makedev(1, 3))
        with ExitStack() as stack:
            holder = self._start(stack, "unshare", "--net", "sleep", "900")
            own = Path("/proc/self/ns/net").readlink()
            eventually(lambda: Path(f"/proc/{holder.pid}/ns/net").readlink() != own)
            self._inside = ["nsenter", f"--target={holder.pid}", "--net"]
            self.run("ip", "link", "set", "lo", "up")
            # With 127.0.0.1 alone, getaddrinfo finds no address.
            self.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
            self.run("mungekey", f"--keyfile={folder}/munge.key")
            files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
            self._start(stack, "munged", "-F", "--force", f"--socket={folder}/munge.sock", *files)
            eventually((folder / "munge.sock").exists)
            self._start(stack, "slurmctld", "-D", "-c")
            self._start(stack, "slurmd", "-D", "-N", "n1")
            eventually(lambda: self.node_state() == "idle")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        with self._stack:
            self.run("scancel", "--user=root")
            eventually(lambda: not self.run("squeue", "--noheader"))

    def node_state(self):
        return self.run("sinfo", "--noheader", "--partition=all", "--format=%T")

    def reason(self):
        return self.run("sinfo", "--noheader", "--partition=all", "--format=%E")

    def submit(self, script, *options):
        """Return the new job's id."""
        return self.run("sbatch", "--parsable", *options, "--wrap", script)

    def run(self, name, *arguments):
        command = [*self._inside, program(name), *arguments]
        done = subprocess.run(
            command,
            env=self._variables,
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def _start(self, stack, name, *arguments):
        with (self.folder / f"{name}.log").open("wb") as log:
            command = [*self._inside, program(name), *arguments]
            process = psutil.Popen(command, env=self._variables, stdout=log, stderr=log)
        stack.callback(process.wait, PATIENCE)
        stack.callback(process.terminate)
        return process
