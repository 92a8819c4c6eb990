"""Runs as a child process that reads every field a few times, and reports each library call.

    python -m gpustream.doctor.probe DRIVER FATAL_CALLS

It prints a line of JSON before each call and another after it, so that the parent knows which call
was running if this process hangs or crashes. FATAL_CALLS is a JSON list of the calls that have
crashed an earlier probe. They are not made again, so that the other GPUs can be read.
"""

import contextlib
import ctypes
import itertools
import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from gpustream.doctor.privacy import IDENTIFYING
from gpustream.doctor.raw_calls import CallDescriber, buffers_of
from gpustream.drivers import pci
from gpustream.drivers.poller import HUNG_SECONDS
from gpustream.drivers.protocol import Driver, driver_class
from gpustream.node import sysfs

_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_POLLS = 3
_INTERVAL = 0.6
_NVML_INSUFFICIENT_SIZE = 7


class _WouldCrash(BaseException):
    """This is raised in place of a call that crashed an earlier probe.

    It is not an `Exception`, because the drivers would catch that and go on to the next call.
    """


class _Tracer:
    """This makes the calls into the vendor's library, and reports each to the parent process."""

    def __init__(self, fatal_calls: list[Any]) -> None:
        # A vendor library that prints must not corrupt the output.
        self._output = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        self._fatal_calls = fatal_calls
        self._describer = CallDescriber()
        self._lock = threading.RLock()
        self._numbers = itertools.count()

    def send(self, **message: Any) -> None:
        """Write one message to the parent, as a line of JSON."""
        with self._lock:
            print(json.dumps(message), file=self._output, flush=True)

    def call(self, function: Any, *arguments: Any) -> Any:
        """Call a function of the library, and report its arguments, its answer and its duration."""
        name, buffers = function.__name__, buffers_of(arguments, function.argtypes)
        with self._lock:
            number, asked = next(self._numbers), self._describer.asked(name, arguments, buffers)
            in_background = isinstance(threading.current_thread(), threading.Timer)
            self.send(call=number, function=name, asked=asked, in_background=in_background)
        if [name, asked] in self._fatal_calls:
            raise _WouldCrash
        began = time.perf_counter()
        code = function(*arguments)
        seconds = time.perf_counter() - began
        with self._lock:
            values = {} if code else self._describer.answered(name, arguments, buffers)
            # After a failure the buffers hold garbage, except for the size that a list needs.
            if code == _NVML_INSUFFICIENT_SIZE and name.startswith("nvml"):
                counts = ((at, out) for at, out in buffers.items() if type(out) is ctypes.c_uint)
                values = {str(at): count.value for at, count in counts}
            self.send(call=number, code=code, seconds=seconds, values=values)
        return code


class _TracedFunction:
    """This wraps a library function so that its calls go through the tracer.

    Attributes are passed through, since the bindings set `argtypes` and `restype` on the function.
    """

    def __init__(self, tracer: _Tracer, function: Any) -> None:
        vars(self).update(tracer=tracer, function=function)

    def __call__(self, *arguments: Any) -> Any:
        return self.tracer.call(self.function, *arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.function, name, value)


def _trace_libraries(tracer: _Tracer) -> None:
    """Patch ctypes so that the vendors' functions are traced. Both vendors' bindings use it."""
    find = ctypes.CDLL.__getitem__

    def find_and_trace(library: ctypes.CDLL, name: str) -> Any:
        if not name.startswith(("nvml", "amdsmi_")) or name == "nvmlErrorString":
            return find(library, name)
        try:
            return _TracedFunction(tracer, find(library, name))
        except AttributeError:
            tracer.send(missing=name)
            raise

    ctypes.CDLL.__getitem__ = find_and_trace  # type: ignore[method-assign]


def _trace_sysfs(tracer: _Tracer) -> None:
    """Patch `Path` to report what the drivers read from sysfs about PCI devices and their ports."""
    root = sysfs().resolve()

    def report(path: Path, text: str) -> None:
        # Only the addresses are kept, since in a virtual machine the other folders have GUIDs.
        folders = [folder for folder in path.parents if _ADDRESS.fullmatch(folder.name)]
        if folders and path.is_relative_to(root) and not IDENTIFYING.search(path.name):
            link = folders[0] / "driver"
            tracer.send(
                place="/".join(folder.name for folder in reversed(folders)),
                driver=link.resolve().name if link.is_symlink() else None,
                file=str(path.relative_to(folders[0])),
                text=text,
            )

    def traced(read: Callable[..., Any]) -> Callable[..., Any]:
        def read_and_report(path: Path, *arguments: Any, **options: Any) -> Any:
            content = read(path, *arguments, **options)
            text = content if isinstance(content, str) else content.decode(errors="replace")
            report(path.resolve(), text)
            return content

        return read_and_report

    for name in ("read_bytes", "read_text"):
        setattr(Path, name, traced(getattr(Path, name)))


def _finishes(task: Callable[[], object]) -> bool:
    """Run a task in a thread, and return whether it finished without hanging or a fatal call.

    A task that raises an ordinary exception counts as finished. A thread that hangs is left behind.
    """
    returned = threading.Event()

    def run() -> None:
        with contextlib.suppress(_WouldCrash):
            with contextlib.suppress(Exception):
                task()
            returned.set()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(HUNG_SECONDS)
    return returned.is_set()


def _read_everything(driver: Driver) -> None:
    """Open the driver, and poll every field of every GPU. A GPU that hangs is not polled again."""
    pci.gpus()  # A GPU that the driver lacks may still be on the bus.
    driver.open()
    fields, gpus = tuple(dict.fromkeys(driver.fields)), list(range(len(driver.entities())))
    attached = []

    def attach(gpu: int) -> None:
        driver.attach(gpu)
        attached.append(gpu)
        driver.listen(gpu)

    def poll(gpu: int) -> None:
        driver.read(gpu, fields)
        driver.parts(gpu, fields)

    driver.plan(dict.fromkeys(gpus, dict.fromkeys(fields, _INTERVAL)))
    gpus = [gpu for gpu in gpus if _finishes(partial(attach, gpu)) and gpu in attached]
    for number in range(_POLLS):
        if number:
            time.sleep(_INTERVAL)
        gpus = [gpu for gpu in gpus if _finishes(partial(poll, gpu))]
    _finishes(partial(driver.wait_events, 0))


def main() -> None:
    """Trace the driver that the command line names, and exit without running any exit handlers."""
    tracer = _Tracer(json.loads(sys.argv[2]))
    _trace_libraries(tracer)
    _trace_sysfs(tracer)
    # If the library does not start, the calls that were made say why.
    with contextlib.suppress(Exception, _WouldCrash):
        _read_everything(driver_class(sys.argv[1])({}))
    os._exit(0)  # A vendor's exit handler can hang like any other call.


if __name__ == "__main__":
    main()
