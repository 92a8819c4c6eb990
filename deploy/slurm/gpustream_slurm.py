"""Tells gpustream that a Slurm job starts or stops. docs/jobs.md has the set-up.

It runs in the node's own Python, so it keeps to 3.6 and the standard library.
"""

import glob
import json
import os
import re
import socket
import sys
import syslog
import time

SOCKET = os.environ.get("GPUSTREAM_SOCKETS", "/run/gpustream/*.sock")
INBOX = os.environ.get("GPUSTREAM_INBOX", "/var/lib/gpustream/inbox")
PROCFS = os.environ.get("GPUSTREAM_PROCFS", "/proc")
PATIENCE_SECONDS = 1.0
MOST_NOTES = 10000


def expand(text):
    """Slurm's lists, such as `a[01-03,7],b`."""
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


def gres_files():
    """The device files of this node's GPUs, in the order that SLURM_JOB_GPUS counts."""
    folder = os.path.dirname(os.environ.get("SLURM_CONF", "/etc/slurm/slurm.conf"))
    node, files = os.environ.get("SLURMD_NODENAME"), []
    if not os.path.isfile(os.path.join(folder, "gres.conf")):
        return []
    with open(os.path.join(folder, "gres.conf"), encoding="utf-8-sig", errors="replace") as file:
        text = re.sub(r"#.*", "", file.read()).replace("\\\n", " ")
    for line in text.splitlines():
        keys = {key.lower(): value for key, value in re.findall(r'(\w+)\s*=\s*"?([^\s"]+)', line)}
        is_here = "nodename" not in keys or node in expand(keys["nodename"])
        if is_here and keys.get("name", "").lower() == "gpu":
            files += expand(keys.get("file") or keys.get("files", ""))
    return files


def gpu_behind(path):
    """By PCI address where the kernel tells it, since a minor number need not be an index."""
    name = os.path.basename(path)
    if name.startswith("renderD"):
        return os.path.basename(os.readlink(f"/sys/class/drm/{name}/device"))
    minor = re.search(r"[0-9]+$", name).group()
    for information in glob.glob(PROCFS + "/driver/nvidia/gpus/*/information"):
        with open(information, errors="replace") as file:
            if re.search(rf"^Device Minor:\s*{minor}\s*$", file.read(), re.M):
                return os.path.basename(os.path.dirname(information))
    return minor


def devices():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if all(name.startswith(("GPU-", "MIG-")) for name in visible):
        return visible
    positions = os.environ["SLURM_JOB_GPUS"].split(",")
    files = gres_files()
    return [gpu_behind(files[int(position)]) for position in positions] if files else positions


def ask(verb, request):
    """The agent's complaint, if it has one. Raises OSError if it does not answer."""
    data = json.dumps(request).encode()
    head = f"POST /v1/jobs/{verb} HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n"
    for path in sorted(glob.glob(SOCKET)):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(PATIENCE_SECONDS)
            if connection.connect_ex(path) != 0:
                continue
            connection.sendall(head.encode() + data)
            body = connection.makefile("rb").read().partition(b"\r\n\r\n")[2]
        error = json.loads(body.decode()).get("error") if body else "the agent is stopping"
        if error != "the agent is stopping":
            return error
    raise ConnectionError("no agent is listening on " + SOCKET)


def leave(note):
    """The agent finds it when it is back."""
    name = os.path.join(INBOX, os.urandom(12).hex())
    with open(name, "x") as file:
        os.fchmod(file.fileno(), 0o644)
        json.dump(note, file)
    os.rename(name, name + ".json")


def tell(verb):
    request = {
        "job_id": os.environ["SLURM_JOB_ID"],
        "attempt": int(os.environ.get("SLURM_JOB_RESTART_COUNT") or 0),
        "user": os.environ.get("SLURM_JOB_USER", ""),
        "scheduler": "slurm",
    }
    if verb == "start":
        request["devices"] = devices()
    note = {"v": 1, "verb": verb, "time_us": int(time.time() * 1e6), "request": request}
    try:
        return ask(verb, request)
    except OSError:
        if not os.path.isdir(INBOX) or len(os.listdir(INBOX)) >= MOST_NOTES:
            raise
        return leave(note)


def main():
    try:
        problem = tell(sys.argv[1])
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    if problem:
        text = f"gpustream: job {os.environ.get('SLURM_JOB_ID')}: {problem}"
        print(text, file=sys.stderr)
        if "SLURM_SCRIPT_CONTEXT" in os.environ:
            syslog.syslog(syslog.LOG_WARNING, text)  # slurmd throws stderr away


if __name__ == "__main__":
    main()
