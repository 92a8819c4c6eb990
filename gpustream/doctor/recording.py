"""Runs the probe, and collects the calls that it reports, for their timings and for `--record`."""

import json
import os
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from gpustream.doctor.programs import how_it_ended, run_program
from gpustream.doctor.report import CallTimes
from gpustream.drivers import pci
from gpustream.errors import describe

FORMAT = "gpustream doctor recording"
VERSION = 1
_DEADLINE_SECONDS = 20.0


@dataclass
class Recording:
    """This holds the calls that one driver made into its library, and what it read from sysfs."""

    calls: list[dict[str, Any]] = field(default_factory=list)
    """Each call has a `function`, the arguments that it was `asked`, and its `answers` in order."""
    missing: list[str] = field(default_factory=list)
    """These are the functions that the driver looked for and the library lacks."""
    pci_devices: dict[str, dict[str, Any]] = field(default_factory=dict)
    """This holds each PCI device's kernel `driver`, and the `files` that were read. A device's key
    is the path of addresses from its root port down."""
    problems: list[str] = field(default_factory=list)
    """These describe the calls that hung or crashed, and any failure of the probe itself."""

    def times(self) -> list[CallTimes]:
        """Return the timings of each function, with the slowest median first."""
        spans: dict[str, list[float]] = defaultdict(list)
        for call in self.calls:
            for answer in call["answers"]:
                spans[call["function"]] += answer.get("seconds", [])
        times = (CallTimes(name, len(s), median(s), max(s)) for name, s in spans.items() if s)
        return sorted(times, key=lambda timing: -timing.median_seconds)


async def record(driver: str) -> Recording:
    """Run the probe, and run it again without any call that crashes it."""
    deadline = time.monotonic() + _DEADLINE_SECONDS
    fatal: list[Any] = []
    environment = {"PYTHONPATH": os.pathsep.join(entry or "." for entry in sys.path)}
    while True:
        command = [sys.executable, "-P", "-m", "gpustream.doctor.probe", driver, json.dumps(fatal)]
        try:
            outcome = await run_program(command, deadline - time.monotonic(), environment)
        except OSError as error:
            return Recording(problems=[f"no process could be started: {describe(error)}"])
        # The last line is either empty or cut short.
        messages = [json.loads(line) for line in outcome.stdout.split("\n")[:-1]]
        returned = {message["call"] for message in messages if "code" in message}
        unfinished = (
            [message["function"], message["asked"]]
            for message in messages
            if "function" in message and message["call"] not in returned
        )
        pending = [call for call in unfinished if call not in fatal]
        if not outcome.status or not pending:
            break
        fatal.append(pending[-1])
    recording = _collect(messages, fatal)
    if outcome.status is None:
        recording.problems.append(f"the calls were not finished after {_DEADLINE_SECONDS:g} s")
    elif outcome.status:
        recording.problems.append(f"the process that times them {how_it_ended(outcome.status)}")
    return recording


def _pci_devices(messages: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return the GPU vendors' devices and the ports above them, and no other hardware."""
    devices: dict[str, dict[str, Any]] = {}
    for read in (message for message in messages if "file" in message):
        device = devices.setdefault(read["place"], {"driver": read["driver"], "files": {}})
        device["files"][read["file"]] = read["text"]
    vendors = (f"{pci.NVIDIA:#06x}", f"{pci.AMD:#06x}", "")
    wanted = [
        at for at, device in devices.items() if device["files"].get("vendor", "").strip() in vendors
    ]
    return {
        at: device for at, device in devices.items() if any(gpu.startswith(at) for gpu in wanted)
    }


def _collect(messages: list[dict[str, Any]], fatal: list[Any]) -> Recording:
    """Build a recording from the probe's messages, with one entry for each distinct call."""
    recording = Recording(pci_devices=_pci_devices(messages))
    results = {message["call"]: message for message in messages if "code" in message}
    calls: dict[str, dict[str, Any]] = {}
    for message in messages:
        if "missing" in message and message["missing"] not in recording.missing:
            recording.missing.append(message["missing"])
        if not (function := message.get("function")):
            continue
        identity, result = [function, message["asked"]], results.get(message["call"])
        if not result and identity not in fatal and message["in_background"]:
            continue  # It is a slow call that the end of the probe has cut off.
        blank = {"function": function, "asked": message["asked"], "answers": []}
        answers = calls.setdefault(json.dumps(identity), blank)["answers"]
        if not result:
            crashed = identity in fatal
            answers.append({"code": "crashed" if crashed else "hung"})
            problem = f"{function} {'crashed its process' if crashed else 'did not return'}"
            if problem not in recording.problems:
                recording.problems.append(problem)
            continue
        answer = {"code": result["code"], "values": result["values"]}
        # An answer that repeats the last one only adds its time to it.
        if not answers or any(answers[-1].get(key) != answer[key] for key in answer):
            answers.append(answer | {"seconds": []})
        answers[-1]["seconds"].append(round(result["seconds"], 7))
    recording.calls = list(calls.values())
    return recording


def as_text(recordings: dict[str, Recording], version: str) -> str:
    """Return the recordings as one JSON document, with a line for each call for easy review."""
    drivers = []
    for driver, recording in recordings.items():
        head = json.dumps({"missing": recording.missing, "pci_devices": recording.pci_devices})
        calls = ",\n".join(map(json.dumps, recording.calls))
        drivers.append(f'"{driver}": {head[:-1]}, "calls": [\n{calls}\n]}}')
    head = json.dumps({"format": FORMAT, "v": VERSION, "gpustream": version})
    return head[:-1] + ', "drivers": {\n' + ",\n".join(drivers) + "\n}}\n"
