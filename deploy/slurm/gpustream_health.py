"""Drains a Slurm node while gpustream reports a fault. docs/reference/alerts.md has the set-up.

It runs in the node's own Python, so it must keep to Python 3.6 and the standard library.
"""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
import zlib

# The socket is named after the pipeline file, which in the systemd unit is node.yaml.
SOCKET = os.environ.get("GPUSTREAM_CHECK_SOCKET", "/run/gpustream/node.sock")
SEVERITY = os.environ.get("GPUSTREAM_CHECK_SEVERITY", "critical")
# The node is drained once its health has been unknown for this long. The default leaves time for
# the unit's watchdog to notice a stall, and for the slowest start that the unit allows.
GRACE_SECONDS = os.environ.get("GPUSTREAM_CHECK_GRACE_SECONDS", "250")
STATE = os.environ.get("GPUSTREAM_HOOK_STATE", "/run/gpustream-slurm")
NODE = os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
TIMEOUT_SECONDS = 13
FAULT_STATUS = 3
LONGEST_REASON = 500


def run(*command):
    """Return the exit status, and what the command printed or why it could not be run."""
    try:
        done = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return 1, f"{command[0]} cannot be run: {error}"
    return done.returncode, done.stdout.decode(errors="replace").strip()


def scontrol(*arguments):
    """Run `scontrol` and return its output, or exit if it fails."""
    status, text = run("scontrol", *arguments)
    if status:
        sys.exit(f"gpustream: scontrol {arguments[0]} failed: {text}")
    return text


def signed(line):
    """Return a drain reason that ends in its own checksum.

    The checksum marks a drain as this script's, without a file that a reboot would lose. An
    operator who changes the reason in any way, even by adding a note, takes the drain over.
    """
    plain = re.sub(r"[^ -~]|[\"\\]", "?", " ".join(line.split()))[:LONGEST_REASON]
    return f"{plain} (gpustream {zlib.crc32(plain.encode()):08x})"


def is_signed(reason):
    """Return whether this script wrote the reason, and nobody has changed it since."""
    return signed(reason.rpartition(" (gpustream ")[0]) == reason


def node_status():
    """Return the node's state flags, and the reason without Slurm's `[user@time]`."""
    text = scontrol("show", "node", NODE)
    flags = set(re.findall(r"[A-Z_]+", re.search(r"^\s*State=(\S+)", text, re.M).group(1)))
    reason = re.search(r"^\s*Reason=(.*?)(?: \[\S+@\S+\])?\s*$", text, re.M)
    return flags, reason.group(1) if reason else ""


def seconds_unknown(is_unknown):
    """Note this check's result, and return how long the node's health has been unknown."""
    path, now = os.path.join(STATE, NODE + ".unknown"), time.monotonic()
    if not is_unknown:
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)
        return 0.0
    with contextlib.suppress(OSError, ValueError), open(path) as file:
        since = json.load(file)["since"]
        if since <= now:  # A time in the future must be from an earlier boot.
            return now - since
    try:
        os.makedirs(STATE, mode=0o755, exist_ok=True)
        with open(path, "w") as file:
            json.dump({"v": 1, "since": now}, file)
    except OSError:  # A grace period that cannot be timed would never end, so there is none.
        return float("inf")
    return 0.0


def main():
    """Drain the node if it has a fault, and undrain it if this script's drain no longer applies."""
    status, text = run("gpustream", "alerts", "--check", "--severity", SEVERITY, "--socket", SOCKET)
    is_unknown = status not in (0, FAULT_STATUS)
    waited = seconds_unknown(is_unknown)
    if is_unknown and waited < float(GRACE_SECONDS):
        return
    flags, reason = node_status()
    is_ours = "DRAIN" in flags and is_signed(reason)
    if not is_ours and flags & {"DRAIN", "DOWN", "FAIL"}:
        return  # Someone else has taken the node out of service, and their reason must stay.
    if status == 0:
        if is_ours and not any(flag == "DOWN" or flag.startswith("REBOOT") for flag in flags):
            scontrol("update", f"NodeName={NODE}", "State=UNDRAIN")
        return
    wanted = signed(text.rpartition("\n")[2])
    # If the agent has stopped answering, the fault that drained the node stays as the reason.
    if wanted != reason and not (is_ours and is_unknown):
        scontrol("update", f"NodeName={NODE}", "State=DRAIN", f"Reason={wanted}")


if __name__ == "__main__":
    main()
