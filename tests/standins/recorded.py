"""A stand-in that answers as the machine of a `gpustream doctor --record` file did.

    board = RecordedNode(path, folder)   # then set board.environment for the processes under test

A recording is a list of calls, and not of fields, so no C is needed: in each process that gets the
environment, ctypes hands the vendor's own bindings a library that looks each call up. A call gives
its recorded answers in order, and then keeps giving the last. It takes as long as it took, and it
hangs or crashes where it did. A call that the recording lacks is "not supported".
"""

import ctypes
import importlib.util
import itertools
import json
import os
import threading
import time
from collections import Counter
from pathlib import Path

from gpustream.doctor import raw_calls
from gpustream.doctor.recording import FORMAT, VERSION

_LIBRARIES = {"libnvidia-ml.so.1": "nvml", "libamd_smi.so": "amdsmi"}
_NOT_SUPPORTED = {"nvml": 3, "amdsmi": 2}
# The position of each wait's timeout, and the code with which it says that no event came.
_WAITS = {"nvmlEventSetWait_v2": (2, 10), "amdsmi_get_gpu_event_notification": (0, 40)}
_ALWAYS_SUCCEED = ("nvmlShutdown", "nvmlEventSetFree", "nvmlGpmSampleFree", "amdsmi_shut_down")


def read_recording(path):
    try:
        recording = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not a recording, because it is not JSON: {error}") from None
    if not isinstance(recording, dict) or recording.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by `gpustream doctor --record`")
    if recording.get("v") != VERSION:
        raise ValueError(f"{path} has version {recording.get('v')}, and only {VERSION} is known")
    return recording


class RecordedNode:
    def __init__(self, path, folder):
        drivers = read_recording(path)["drivers"]
        self.hook = folder / "hook"
        self.hook.mkdir(parents=True)
        (self.hook / "sitecustomize.py").write_text(
            f"import runpy, sys\nsys.path.append({str(Path(__file__).parents[2])!r})\n"
            f"runpy.run_path({__file__!r})['install']({str(Path(path).resolve())!r})\n"
        )
        sysfs = (folder / "sys").resolve()
        for driver in drivers.values():
            for place, device in driver["pci_devices"].items():
                _add_pci_device(sysfs, place, device)
        # As ROCm's own wrapper, the installed one is accepted whatever library was recorded.
        (wrappers := folder / "rocm/share/amd_smi").mkdir(parents=True)
        (wrappers / "amdsmi").symlink_to(Path(importlib.util.find_spec("amdsmi").origin).parent)
        inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        self.environment = {
            "PYTHONPATH": os.pathsep.join(filter(None, (str(self.hook), *inherited))),
            "GPUSTREAM_SYSFS": str(sysfs),
            "ROCM_HOME": str(folder / "rocm"),
        }

    def use(self, monkeypatch):
        """Every gpustream that the test starts, and its own `connect()`, now finds this node."""
        monkeypatch.syspath_prepend(self.hook)
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        return self


def _add_pci_device(sysfs, place, device):
    def inside(path):
        if not path.resolve().is_relative_to(sysfs):
            raise ValueError(f"the recording names a file outside sysfs: {path}")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    folder = sysfs / "devices/pci" / place
    for name, text in device["files"].items():
        inside(folder / name).write_text(text)
    links = {sysfs / "bus/pci/devices" / folder.name: folder}
    if device["driver"]:
        links[folder / "driver"] = sysfs / "bus/pci/drivers" / device["driver"]
    for link, target in links.items():
        if not link.is_symlink():
            inside(link).symlink_to(inside(target))


def install(path):
    """Runs as each process starts."""
    drivers, libraries = read_recording(path)["drivers"], {}

    class RecordedCDLL(ctypes.CDLL):
        _recorded = None

        def __init__(self, name, *arguments, **options):
            if not (driver := _LIBRARIES.get(Path(name or "").name)):
                super().__init__(name, *arguments, **options)
            elif driver not in drivers:
                raise OSError(f"{name}: the recorded machine has no such library")
            else:
                if driver not in libraries:
                    libraries[driver] = _Library(driver, drivers[driver])
                self._recorded = libraries[driver]

        def __getitem__(self, name):
            return self._recorded.find(name) if self._recorded else super().__getitem__(name)

    ctypes.CDLL = RecordedCDLL


class _Function:
    argtypes = None

    def __init__(self, library, name):
        self._library, self.__name__ = library, name

    def __call__(self, *arguments):
        buffers = raw_calls.buffers_of(arguments, self.argtypes)
        return self._library.call(self.__name__, arguments, buffers)


class _Library:
    def __init__(self, driver, recording):
        self._refusal, self._missing = _NOT_SUPPORTED[driver], recording["missing"]
        self._describer = raw_calls.CallDescriber()
        self._sample_buffers = itertools.count(1 << 20)
        self._turns = Counter()
        self._answers = {}
        """By the function and what it is asked. One entry of a batch counts as a call too."""
        self._failed_batches = []
        for call in recording["calls"]:
            function, asked = call["function"], call["asked"]
            answers = [
                answer | {"seconds": seconds}
                for answer in call["answers"]
                for seconds in answer.get("seconds", [0])
            ]
            self._answers[_key(function, asked)] = answers
            if function in (raw_calls.FIELD_VALUES, raw_calls.GPM_METRICS):
                self._note_entries(function, asked, answers)

    def _note_entries(self, function, asked, answers):
        if answers[-1]["code"]:
            self._failed_batches.append((function, asked))
        for answer in answers:
            for entry, value in answer.get("values", {}).items():
                self._answers.setdefault(_key(function, [*asked[:-1], entry]), []).append(value)

    def find(self, name):
        if name in self._missing:
            raise AttributeError(f"undefined symbol: {name}")
        if name == "nvmlErrorString":
            return lambda code: b"an error of the recorded machine"
        return _Function(self, name)

    def call(self, function, arguments, buffers):
        if function == "nvmlGpmSampleAlloc":
            _set_address(buffers[0], next(self._sample_buffers))
            return 0
        asked = self._describer.asked(function, arguments, buffers)
        if function in (raw_calls.FIELD_VALUES, raw_calls.GPM_METRICS):
            return self._call_batch(function, asked, buffers)
        answer = self._next(function, asked)
        if function in _WAITS:
            position, no_event = _WAITS[function]
            time.sleep(getattr(arguments[position], "value", arguments[position]) / 1000)
            return answer["code"] if answer and answer["code"] else no_event
        if not answer:
            return 0 if function in _ALWAYS_SUCCEED else self._refusal
        _take_as_long(answer)
        for position, value in answer["values"].items():
            buffer = buffers[int(position)]
            if function == "amdsmi_get_gpu_metrics_info":
                # A member that the recorded ROCm lacked must read as unsupported, and not as 0.
                ctypes.memset(ctypes.addressof(buffer), 0xFF, ctypes.sizeof(buffer))
            self._fill(buffer, value)
        return answer["code"]

    def _next(self, function, asked):
        if not (answers := self._answers.get(key := _key(function, asked))):
            return None
        self._turns[key] += 1
        return answers[min(self._turns[key], len(answers)) - 1]

    def _call_batch(self, function, asked, buffers):
        """Any mix of entries can be asked for. One that holds a failed batch fails as that did."""
        *owner, entries = asked
        failures = (
            self._next(name, failed)
            for name, failed in self._failed_batches
            if (name, failed[:-1]) == (function, owner) and {*failed[-1]} <= {*entries}
        )
        if answer := self._next(function, asked) or next(failures, None):
            _take_as_long(answer)
            if answer["code"]:
                return answer["code"]
        for at, entry in enumerate(entries):
            found = self._next(function, [*owner, entry]) or {"code": self._refusal}
            if function == raw_calls.GPM_METRICS:
                metric = buffers[0].metrics[at]
                metric.nvmlReturn, metric.value = found["code"], float(found.get("value", 0))
                continue
            numbers = (*map(int, entry.split("/")), found.get("type", 0), found["code"])
            layout, memory = raw_calls.FIELD_VALUE, memoryview(buffers[2]).cast("B")
            layout.pack_into(memory, at * layout.size, *numbers, found.get("bits", 0))
        return 0

    def _fill(self, buffer, value):
        """The reverse of what the recorder does with a buffer."""
        size = ctypes.sizeof(buffer)
        if value is None:
            return
        if raw_calls.is_handle(type(buffer)):
            _set_address(buffer, address := int(value.removeprefix("handle ")))
            self._describer.handles[address] = value
        elif isinstance(buffer, ctypes.Array):
            ctypes.memset(buffer, 0, size)
            if isinstance(value, str):
                buffer.value = value.encode()[: size - 1]
                return
            for at, item in enumerate(value[: len(buffer)]):
                self._fill(buffer._type_.from_buffer(buffer, at * size // len(buffer)), item)
        elif isinstance(buffer, ctypes.Structure):
            for name, kind, *bits in buffer._fields_:
                if name in value and bits:
                    setattr(buffer, name, value[name])
                elif name in value:
                    offset = getattr(type(buffer), name).offset
                    self._fill(kind.from_buffer(buffer, offset), value[name])
        elif isinstance(buffer, ctypes.c_float | ctypes.c_double):
            buffer.value = float(value)
        else:
            ctypes.memmove(ctypes.byref(buffer), (value % 256**size).to_bytes(size, "little"), size)


def _key(function, asked):
    return json.dumps([function, asked])


def _set_address(handle, address):
    ctypes.c_void_p.from_buffer(handle).value = address


def _take_as_long(answer):
    if answer["code"] == "crashed":
        os.abort()
    if answer["code"] == "hung":
        threading.Event().wait()
    if answer["seconds"] > 0.001:  # A shorter sleep would take longer than the call did.
        time.sleep(answer["seconds"])
