"""The real `gpustream` command in a process of its own."""

import functools
import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.waiting import PATIENCE, eventually

GPUSTREAM = str(Path(sys.executable).with_name("gpustream"))


def gpustream(*arguments, **options):
    command = [GPUSTREAM, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def json_lines(text):
    """Without a last line that is still being written."""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def write_pipeline(folder, **pipeline):
    """As JSON, which is YAML too."""
    path = folder / "pipeline.yaml"
    path.write_text(json.dumps(pipeline, default=str, ensure_ascii=False), encoding="utf-8")
    return path


class Agent:
    def __init__(self, pipeline, *arguments, stdout=None, command=None):
        """With a `command`, `pipeline` only tells where the output goes."""
        self._stdout = pipeline.with_name("stdout")
        self._stderr = pipeline.with_name("stderr")
        with self._stdout.open("wb") as output, self._stderr.open("wb") as errors:
            self.process = subprocess.Popen(
                [GPUSTREAM, *map(str, command or ("run", pipeline, *arguments))],
                stdout=stdout or output,
                stderr=errors,
            )

    @property
    def log(self):
        return self._stderr.read_text()

    def records(self, kind=None):
        records = json_lines(self._stdout.read_text(errors="replace"))
        return [record for record in records if kind in (None, record["kind"])]

    def wait_for(self, condition):
        @functools.wraps(condition)  # A failure then names the condition itself.
        def check():
            running = self.process.poll() is None
            result = condition()
            assert result or running, f"the agent has ended:\n{self.log}"
            return result

        return eventually(check)

    def wait_for_samples(self, more):
        wanted = len(self.records("sample")) + more
        self.wait_for(lambda: len(self.records("sample")) >= wanted)

    def wait_for_log(self, text):
        self.wait_for(lambda: text in self.log)

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.finish()

    def finish(self):
        status = self.process.wait(PATIENCE)
        assert "Traceback" not in self.log, self.log
        return status


def driver_processes(parent=None):
    return list(filter(_is_a_driver, psutil.Process(parent).children()))


def _is_a_driver(process):
    try:
        return "gpustream.drivers.child" in process.cmdline()
    except psutil.NoSuchProcess:  # a zombie too
        return False
