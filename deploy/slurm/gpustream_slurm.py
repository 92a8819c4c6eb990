"""Tells gpustream that a Slurm job starts or stops. docs/reference/jobs.md has the set-up.

It runs in the node's own Python, so it must keep to Python 3.6 and the standard library.
"""

import glob
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import syslog
import time

SOCKET = os.environ.get("GPUSTREAM_SOCKETS", "/run/gpustream/*.sock")
INBOX = os.environ.get("GPUSTREAM_INBOX", "/var/lib/gpustream/inbox")
PROCFS = os.environ.get("GPUSTREAM_PROCFS", "/proc")
STATE = os.environ.get("GPUSTREAM_HOOK_STATE", "/run/gpustream-slurm")
CONF = os.environ.get("SLURM_CONF", "/etc/slurm/slurm.conf")
GRES_CONF = os.path.join(os.path.dirname(CONF), "gres.conf")
AGENT_TIMEOUT_SECONDS = 1.0
SLURM_TIMEOUT_SECONDS = 10.0
MOST_NOTES = 100000
HOLDING_STATES = ("CONFIGURING", "RUNNING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING")


def warn(problem):
    """Report a problem on stderr, and also to syslog when Slurm is running the script."""
    job_id = os.environ.get("SLURM_JOB_ID")
    text = f"gpustream: job {job_id}: {problem}" if job_id else f"gpustream: {problem}"
    print(text, file=sys.stderr)
    if "SLURM_SCRIPT_CONTEXT" in os.environ or not job_id:
        syslog.syslog(syslog.LOG_WARNING, text)  # slurmd discards stderr.


def read(path):
    """Return a file's text, with any bytes that are not UTF-8 replaced."""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return file.read()


def run(command, **options):
    """Return the exit status, and all that the command printed."""
    done = subprocess.run(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=SLURM_TIMEOUT_SECONDS,
        **options,
    )
    return done.returncode, done.stdout.decode(errors="replace")


def expand(text):
    """Return the names in one of Slurm's compact lists, such as `a[01-03,7],b`."""
    names = []
    for item in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        found = re.fullmatch(r"([^\[]*)\[([^\]]*)\](.*)", item)
        if not found:
            names.append(item)
            continue
        for span in found.group(2).split(","):
            first, _, last = span.partition("-")
            for number in range(int(first), int(last or first) + 1):
                names += expand(found.group(1) + str(number).zfill(len(first)) + found.group(3))
    return names


def find_slurmd():
    """Return the /proc folder and the start time of the slurmd that runs this script."""
    pid = os.getppid()
    while pid > 0:
        name, _, rest = read(f"/proc/{pid}/stat").partition("(")[2].rpartition(")")
        if name == "slurmd":
            return f"/proc/{pid}", rest.split()[19]
        pid = int(rest.split()[1])
    return None, None


def layout_from_slurmd(process):
    """Ask `slurmd -G` for the node's GPUs, which it prints in the order of their numbers.

    gres.conf cannot tell that order. Slurm sorts what it detects, MIG instances included, in ways
    that depend on the plugin and the version.
    """
    program, variables = shutil.which("slurmd", path="/usr/local/sbin:/usr/sbin"), {}
    if process:
        program = os.readlink(process + "/exe").replace(" (deleted)", "")
        # Without its library path, slurmd may detect nothing and print another order.
        inherited = (item.partition("=") for item in read(process + "/environ").split("\0"))
        variables = {name: value for name, _, value in inherited if name == "LD_LIBRARY_PATH"}
    # The program reads the node's GPUs only when it is called `slurmd`, and Debian's file is named
    # slurmd-wlm.
    command = ["slurmd", "-G", "-N", os.environ["SLURMD_NODENAME"]]
    _, text = run(command, executable=program, env=dict(variables, SLURM_CONF=CONF))
    gpus = []
    for count, listed in re.findall(r"Gres Name=gpu .*\bCount=([0-9]+) .*\bFile=(\S+)", text):
        files = expand(listed)
        if gpus and "nvidia-cap" in os.path.basename(files[0]):
            gpus[-1] += files  # The shard plugin prints a line for each file of a MIG instance.
        else:
            gpus += [files] if count == "1" else [[file] for file in files]
    if not gpus:
        raise ValueError("it lists no GPU: " + text.strip().rpartition("\n")[2])
    return {"gpus": gpus, "can_share": bool(re.search(r"Gres Name=(shard|mps) ", text))}


def cached_layout():
    """Return the layout from `slurmd -G`, cached until slurmd restarts or its settings change.

    It is cached because detecting the GPUs can take seconds.
    """
    process, started = find_slurmd()
    changed = [os.stat(path).st_mtime_ns for path in (CONF, GRES_CONF) if os.path.exists(path)]
    path = os.path.join(STATE, os.environ["SLURMD_NODENAME"] + ".gpus")
    key = {"v": 1, "slurmd": [process, started], "changed": changed}
    try:
        saved = json.loads(read(path))
        if process and saved["key"] == key:
            return saved["layout"]
    except (OSError, ValueError):
        pass
    layout = layout_from_slurmd(process)
    try:
        os.makedirs(STATE, mode=0o755, exist_ok=True)
        write_atomically(path, {"key": key, "layout": layout})
    except OSError as error:
        warn(f"the order of the GPUs cannot be cached: {error}")
    return layout


def layout_from_gres_conf():
    """Work out the GPUs' order from gres.conf, for a node on which `slurmd -G` fails."""
    text = read(GRES_CONF) if os.path.isfile(GRES_CONF) else ""
    gpus, detection = [], {}
    for line in re.sub(r"#.*", "", text).replace("\\\n", " ").splitlines():
        keys = {key.lower(): value for key, value in re.findall(r'(\w+)\s*=\s*"?([^\s"]+)', line)}
        if "nodename" in keys and os.environ.get("SLURMD_NODENAME") not in expand(keys["nodename"]):
            continue
        if "autodetect" in keys:
            detection["node" if "nodename" in keys else "cluster"] = keys["autodetect"].lower()
        if keys.get("name", "").lower() == "gpu":
            gpus += [[file] for file in expand(keys.get("file") or keys.get("files", ""))]
            if "multiplefiles" in keys:
                gpus.append(expand(keys["multiplefiles"]))
    if detection.get("node", detection.get("cluster")) == "nvml":
        # NVML lists the GPUs in the order of their PCI addresses.
        gpus.sort(key=lambda files: device_behind(files).zfill(12))
    return {"gpus": gpus, "can_share": True}


def node_layout():
    """Return each GPU's device files by its number, and whether Slurm lets jobs share a GPU."""
    if os.path.isfile(CONF):
        try:
            return cached_layout()
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            warn(f"`slurmd -G` failed, so the GPUs' numbers are taken from gres.conf: {error}")
    return layout_from_gres_conf()


def nvidia_gpu(minor):
    """Return the PCI address of the NVIDIA GPU with this minor number, or else the number itself.

    The address is preferred, since a GPU's minor number need not be its index.
    """
    for information in glob.glob(PROCFS + "/driver/nvidia/gpus/*/information"):
        if re.search(rf"^Device Minor:\s*{minor}\s*$", read(information), re.M):
            return os.path.basename(os.path.dirname(information))
    return minor


def device_behind(files):
    """Return the agent's name for the GPU, instance or partition that has these device files."""
    names = " ".join(os.path.basename(file) for file in files)
    render = re.search(r"\brenderD[0-9]+", names)
    if render:
        return os.path.basename(os.readlink(f"/sys/class/drm/{render.group()}/device"))
    for minor in re.findall(r"\bnvidia-cap([0-9]+)", names):
        table = read(PROCFS + "/driver/nvidia-caps/mig-minors")
        found = re.search(rf"^gpu([0-9]+)/gi([0-9]+)/ci([0-9]+)/access {minor}$", table, re.M)
        if found:
            return "/".join([nvidia_gpu(found.group(1)), *found.groups()[1:]])
    return nvidia_gpu(re.search(r"([0-9]+)( |$)", names).group(1))


def devices(gpus):
    """Return the agent's names for the job's GPUs. `gpus` has each GPU's files, by Slurm's
    number."""
    numbers = os.environ["SLURM_JOB_GPUS"].split(",")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    names = []
    for number, name in zip(numbers, visible if len(visible) == len(numbers) else numbers):
        if not name.startswith(("GPU-", "MIG-")):
            name = device_behind(gpus[int(number)]) if gpus else number
        names.append(name)
    return names


def ask(route, request=None):
    """Send a request, and return the records in the answer. Raise OSError if no agent answers."""
    data = json.dumps(request).encode() if request else b""
    head = f"{'POST' if request else 'GET'} {route} HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n"
    for path in sorted(glob.glob(SOCKET)):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(AGENT_TIMEOUT_SECONDS)
            if connection.connect_ex(path) != 0:
                continue
            connection.sendall(head.encode() + data)
            body = connection.makefile("rb").read().partition(b"\r\n\r\n")[2]
        answer = json.loads(body.decode()) if body else {"error": "the agent is stopping"}
        if not answer.get("error"):
            return answer["records"]
        if answer["error"] != "the agent is stopping":
            raise ValueError(answer["error"])
    raise ConnectionError("no agent is listening on " + SOCKET)


def write_atomically(path, content):
    """Write a JSON file under another name and rename it, so that no reader sees half of it."""
    draft = os.path.join(os.path.dirname(path), os.urandom(12).hex())
    with open(draft, "x") as file:
        os.fchmod(file.fileno(), 0o644)
        json.dump(content, file)
    os.rename(draft, path)


def tell(verb):
    """Report the job's start or stop. If no agent answers, leave the request in its inbox."""
    request = {
        "job_id": os.environ["SLURM_JOB_ID"],
        "attempt": int(os.environ.get("SLURM_JOB_RESTART_COUNT") or 0),
        "user": os.environ.get("SLURM_JOB_USER", ""),
        "scheduler": "slurm",
        "account": os.environ.get("SLURM_JOB_ACCOUNT", ""),
        "partition": os.environ.get("SLURM_JOB_PARTITION", ""),
    }
    if verb == "start":
        layout = node_layout()
        request.update(devices=devices(layout["gpus"]), exclusive=not layout["can_share"])
    note = {"v": 1, "verb": verb, "time_us": int(time.time() * 1e6), "request": request}
    try:
        ask("/v1/jobs/" + verb, request)
    except OSError:  # The agent will find the note when it is running again.
        if not os.path.isdir(INBOX) or len(os.listdir(INBOX)) >= MOST_NOTES:
            raise
        note["boot_id"] = read("/proc/sys/kernel/random/boot_id").strip()
        write_atomically(os.path.join(INBOX, os.urandom(12).hex() + ".json"), note)


def has_ended(job_id, attempt):
    """Return whether Slurm says that this run of the job is over. Any doubt counts as no."""
    columns = "--Format=jobid:30,state:30,restartcnt:30"
    status, text = run(["squeue", "--noheader", "--all", "--states=all", columns, "--jobs", job_id])
    if status:
        return "Invalid job id" in text
    for row in (line.split() for line in text.splitlines()):
        if len(row) == 3 and row[0] == job_id and row[1] != "COMPLETING":
            return row[1] not in HOLDING_STATES or int(row[2]) > attempt
    return False


def stop_abandoned_jobs():
    """Stop the jobs that have ended without an epilog that reached the agent."""
    try:
        jobs = ask("/v1/jobs")
    except (OSError, ValueError):  # The agent is not running, or has no `jobs` transform.
        return
    for job in jobs:
        job_id, values = job["tags"]["id"], job["values"]
        is_from_the_prolog = job["tags"].get("scheduler") == "slurm" and "attempt" in values
        if is_from_the_prolog and values["state"] == "running":
            request = {"job_id": job_id, "attempt": values["attempt"], "abandoned": True}
            if has_ended(job_id, values["attempt"]):
                ask("/v1/jobs/stop", request)


def main():
    """Run `start`, `stop` or `reconcile`. Errors are only logged, as a failure would drain the
    node.
    """
    try:
        if sys.argv[1] == "reconcile":
            stop_abandoned_jobs()
        else:
            tell(sys.argv[1])
    except Exception as error:
        warn(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
