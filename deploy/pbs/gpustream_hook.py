"""Tells gpustream when a PBS job starts or stops, and sets the job's `resources_used`.

This is the hook for OpenPBS and PBS Professional. docs/reference/jobs.md says how to set it up. PBS
runs this one file in its own Python, so it must keep to Python 3.6 and the standard library.
"""

import glob
import json
import os
import socket
import time

import pbs

DEFAULTS = {
    "socket": "/run/gpustream/*.sock",
    "inbox": "/var/lib/gpustream/inbox",
    "deadline_seconds": 2.0,
}
# A periodic event's list of jobs is a snapshot, which lacks the jobs that have begun since. So a
# job that the list lacks is stopped only if it is older than this.
SNAPSHOT_SECONDS = 300
MOST_NOTES = 100000


class Agent:
    """This talks to the agent's control socket. All requests of one event share one deadline."""

    def __init__(self, settings):
        self.settings = settings
        self.deadline = time.monotonic() + settings["deadline_seconds"]

    def ask(self, route, body=None):
        """Send a request, and return the records in the answer.

        Raise OSError if no agent answers, and ValueError if the agent refuses the request.
        """
        data = b"" if body is None else json.dumps(body).encode()
        verb = "GET" if body is None else "POST"
        head = f"{verb} {route} HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n"
        with self.connect() as connection:
            connection.sendall(head.encode() + data)
            answer = chunk = connection.recv(1 << 16)
            while chunk:
                connection.settimeout(self.seconds_left())
                chunk = connection.recv(1 << 16)
                answer += chunk
        if not answer:
            raise ConnectionError("the agent has hung up")
        answer = json.loads(answer.partition(b"\r\n\r\n")[2].decode())
        if answer.get("error") == "the agent is stopping":
            raise ConnectionError(answer["error"])
        if answer.get("error"):
            raise ValueError(answer["error"])
        return answer["records"]

    def tell(self, verb, request):
        """Send a start or a stop. If no agent answers, leave it in the inbox and raise OSError."""
        note = {"v": 1, "verb": verb, "time_us": int(time.time() * 1e6), "request": request}
        try:
            return self.ask("/v1/jobs/" + verb, request)
        except OSError:
            inbox = self.settings["inbox"]
            if os.path.isdir(inbox) and len(os.listdir(inbox)) < MOST_NOTES:
                with open("/proc/sys/kernel/random/boot_id") as file:
                    note["boot_id"] = file.read().strip()
                name = os.path.join(inbox, os.urandom(12).hex())
                with open(name, "x") as file:
                    os.fchmod(file.fileno(), 0o644)
                    json.dump(note, file)
                os.rename(name, name + ".json")
            raise

    def connect(self):
        """Return a connection to the first matching socket on which an agent is listening."""
        for path in sorted(glob.glob(self.settings["socket"])):
            connection = socket.socket(socket.AF_UNIX)
            connection.settimeout(self.seconds_left())
            if connection.connect_ex(path) == 0:
                return connection
            connection.close()
        raise ConnectionError("no agent is listening on " + self.settings["socket"])

    def seconds_left(self):
        """Return the seconds that are left until the deadline."""
        return max(self.deadline - time.monotonic(), 0.001)


def read_settings():
    """Return the defaults, overridden by the hook's configuration file if it has one."""
    if not getattr(pbs, "hook_config_filename", None):
        return DEFAULTS
    with open(pbs.hook_config_filename, encoding="utf-8-sig") as file:
        return dict(DEFAULTS, **json.load(file))


def gpus_of(job):
    """Return the job's GPUs on this node, from the file that PBS's cgroup hook wrote.

    The job's own environment is not used, since it holds whatever the job's user put there.
    """
    home = pbs.pbs_conf.get("PBS_MOM_HOME") or pbs.pbs_conf["PBS_HOME"]
    folder = os.path.join(home, "aux")
    if job.id + ".env" not in os.listdir(folder):
        return []
    with open(os.path.join(folder, job.id + ".env"), errors="replace") as file:
        variables = dict(line.strip().partition("=")[::2] for line in file)
    listed = variables.get("CUDA_VISIBLE_DEVICES", "").replace("\\", "")
    return [name for name in listed.split(",") if name]


def identity(job):
    """Return the job's id and its attempt, which tells apart the runs of a job that is run
    again."""
    count = getattr(job, "run_count", None)
    return {"job_id": job.id, "attempt": None if count is None else int(count)}


def start(agent, job):
    """Report the job's start if it has GPUs on this node, and return the agent's records of it."""
    gpus = gpus_of(job)
    if not gpus:
        return []
    about = {"devices": gpus, "user": str(job.euser or ""), "scheduler": "pbs"}
    return agent.tell("start", dict(identity(job), **about))


def stop(agent, job):
    """Report the job's stop if it has GPUs here or the agent knows it, and return its records."""
    if not gpus_of(job) and not agent.ask("/v1/jobs/show", {"job_id": job.id}):
        return []
    return agent.tell("stop", dict(identity(job), wait_seconds=agent.seconds_left() * 0.75))


def set_usage(job, records):
    """Set the job's `resources_used` to this node's sums, which PBS adds to the other nodes'.

    A resource that was not measured is left as it is.
    """
    rows = [record["values"] for record in records[1:]]
    loads = [row["gpu_util_avg_percent"] for row in rows if "gpu_util_avg_percent" in row]
    peaks = [
        100 * row["memory_peak_bytes"] / row["memory_total_bytes"]
        for row in rows
        if "memory_peak_bytes" in row and "memory_total_bytes" in row
    ]
    joules = [row["energy_joules"] for row in rows if "energy_joules" in row]
    if loads:
        job.resources_used["gpupercent"] = round(sum(loads))
    if peaks:
        job.resources_used["gpumemmaxpercent"] = round(sum(peaks))
    if joules:
        job.resources_used["gpupowerusage"] = round(sum(joules) / 3600, 4)


def zero_on_primary(job):
    """Set the resources to 0 on a GPU job's primary node, if the job has no GPU on that node.

    PBS adds up the sister nodes' values only for the resources that the primary node has set.
    """
    if job.in_ms_mom() and not gpus_of(job) and "ngpus=" in str(job.exec_vnode):
        for name, zero in (("gpupercent", 0), ("gpumemmaxpercent", 0), ("gpupowerusage", 0.0)):
            job.resources_used[name] = zero


def on_launch(agent, job):
    """Report the job's start. A repeated start changes nothing."""
    start(agent, job)


def on_epilogue(agent, job):
    """Report the job's stop, and set its final usage."""
    zero_on_primary(job)
    set_usage(job, stop(agent, job))


def update(agent, job, known):
    """Set one job's usage so far. `known` maps job ids to the agent's records."""
    zero_on_primary(job)
    values = known.get(job.id, {}).get("values", {})
    if values.get("reason") == "stopped" and values.get("attempt") == identity(job)["attempt"]:
        set_usage(job, agent.ask("/v1/jobs/show", {"job_id": job.id}))
    else:  # The job's start may have been lost, and a second start does no harm.
        set_usage(job, start(agent, job))


def on_periodic(agent, jobs):
    """Update the usage of every job on the node, and stop the jobs that PBS no longer has."""
    known = {record["tags"]["id"]: record for record in agent.ask("/v1/jobs")}
    for job_id in jobs:
        guarded(update, agent, jobs[job_id], known)
    for job_id, record in known.items():
        values = record["values"]
        is_old = time.time() - values["start_us"] / 1e6 > SNAPSHOT_SECONDS
        is_ours = record["tags"].get("scheduler") == "pbs" and values["state"] == "running"
        if is_ours and is_old and job_id not in jobs:  # The job's epilogue was skipped.
            guarded(agent.tell, "stop", {"job_id": job_id, "abandoned": True})


def guarded(action, *arguments):
    """Run an action and log any error, since a hook that raises would make PBS reject the event."""
    try:
        action(*arguments)
    except Exception as error:
        pbs.logmsg(pbs.LOG_WARNING, f"gpustream: {type(error).__name__}: {error}")


def handle(event):
    """Do what one PBS event calls for."""
    agent = Agent(read_settings())
    if event.type == pbs.EXECJOB_LAUNCH:
        on_launch(agent, event.job)
    elif event.type == pbs.EXECJOB_EPILOGUE:
        on_epilogue(agent, event.job)
    elif event.type == pbs.EXECHOST_PERIODIC:
        on_periodic(agent, event.job_list)
    elif event.type == pbs.EXECJOB_BEGIN:  # A sister node that runs no task gets no launch event.
        start(agent, event.job)
    elif event.type == pbs.EXECJOB_END:  # The epilogue may have been skipped.
        stop(agent, event.job)


guarded(handle, pbs.event())
pbs.event().accept()
