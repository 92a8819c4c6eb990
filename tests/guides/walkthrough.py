"""Follows a guide in docs/guides as a reader would, and compares the output with what it shows.

A `console` block is run: each line that starts with `$ ` is a command, which must succeed and print
the lines below it. A comment on the line before a block changes that:

    <!-- file: NAME -->         The block is saved as that file.
    <!-- not run: REASON -->    The block cannot run in a test.
    <!-- keeps running -->      The command is left running, and its stdout must begin as shown.
    <!-- repeat -->             The commands are repeated until they print what is shown.
    <!-- figures vary -->       Numbers are not compared. This can follow `repeat` after a comma.
    <!-- received: NAME -->     The block is what a server gets. The test says how to ask for that.

Any other block is an error, so that no example can go untested by accident. Times, ids and the
widths of columns are never compared.

After a change to what gpustream prints, run the tests with UPDATE_GUIDES=1. They then write the
real output into the guides, and the diff shows what has changed.
"""

import os
import re
import shutil
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support.agent import GPUSTREAM
from tests.support.prerequisites import ROOT
from tests.support.waiting import PATIENCE

GUIDES = ROOT / "docs/guides"
HOST = "node7"

_HEADING_OR_BLOCK = re.compile(
    r"^#+ (?P<heading>[^\n]*)"
    r"|^(?:<!-- (?P<mark>[^\n]*) -->\n)?(?P<fence> *(?:```|~~~))(?P<language>\w*)\n"
    r"(?P<text>.*?)^(?P=fence)",
    re.M | re.S,
)
_COMMAND = re.compile(r"^\$ ((?:[^\n]*\\\n)*[^\n]*)\n((?:(?!\$ )[^\n]*\n)*)", re.M)
_CONSOLE_MARKS = {"keeps running", "repeat", "figures vary"}
_CHANGING_TEXT = re.compile(
    r"\d{4}-\d\d-\d\d[ T]|\d\d:\d\d:\d\d(\.\d+)?"  # dates and times
    r"|\b[0-9a-f]{16}\b|GPU-[0-9a-f-]{36}"  # the ids of alerts and GPUs
)
_IS_UPDATING = bool(os.environ.get("UPDATE_GUIDES"))
# An update has no output to wait for, so it takes what there is after this long.
_UPDATE_SECONDS = 12


@dataclass
class Block:
    heading: str
    kind: str
    """This is `console`, `file`, `received` or `not run`."""
    detail: str
    """This is the name or the reason, or else the marks of a console block."""
    text: str
    offset: int


def blocks_of(markdown):
    """Return a guide's code blocks. Raise ValueError for one that is neither run nor marked."""
    blocks, heading = [], ""
    for found in _HEADING_OR_BLOCK.finditer(markdown):
        if found["heading"]:
            heading = found["heading"]
            continue
        mark, text = found["mark"] or "", found["text"]
        kind, _, detail = mark.partition(": ")
        if not (kind in ("file", "received", "not run") and detail):
            is_console = found["language"] == "console" and text.startswith("$ ")
            if not is_console or set(filter(None, mark.split(", "))) - _CONSOLE_MARKS:
                raise ValueError(f"a block under {heading!r} is neither run nor marked:\n{text}")
            if "repeat" in mark and not all(shown for _, shown in _COMMAND.findall(text)):
                raise ValueError(f"a repeated command shows no output to wait for:\n{text}")
            kind, detail = "console", mark
        blocks.append(Block(heading, kind, detail, text, found.start("text")))
    return blocks


def comparable(output, do_figures_vary=False):
    """Return the output's lines, without what differs from one run to the next."""
    output = _CHANGING_TEXT.sub("*", output)
    if do_figures_vary:
        output = re.sub(r"(?<![A-Za-z\d])\d[\d.]*(e\+\d+)?", "0", output)
    return [" ".join(line.split()) for line in output.splitlines() if line.strip()]


class Walkthrough:
    """This runs one guide's blocks in order, in `folder`. It fails if the test leaves any out.

    `replacements` maps the guide's paths, addresses and long waits to the test's. `received` maps
    the name in each `received` mark to a function that returns the text which has arrived.
    """

    def __init__(self, name, folder, replacements=None, received=None, variables=None):
        self._page = GUIDES / name
        self._markdown = self._page.read_text()
        self._blocks = blocks_of(self._markdown)
        self._folder = folder
        self._replacements = {old: str(new) for old, new in (replacements or {}).items()}
        # If the guide has changed a path or an address, its commands would reach the real one.
        assert [old for old in self._replacements if old not in self._markdown] == []
        self._received = received or {}
        self._variables = {"NODE_NAME": HOST, "no_proxy": "*", "PYTHONUNBUFFERED": "1"}
        self._variables["PATH"] = f"{folder}/bin:{Path(GPUSTREAM).parent}:{os.environ['PATH']}"
        self._variables |= variables or {}
        self._running = []
        self._updates = []
        shutil.copytree(ROOT / "deploy", folder / "deploy")

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        for process in self._running:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if self._updates:
            self._write_updates()
        if not error_type:
            left = [block.heading for block in self._blocks if block.kind != "not run"]
            assert left == [], "the test has not followed the guide to its end"

    def follow(self, until=None):
        """Run the next blocks, up to the heading `until` or to the end."""
        assert until is None or until in (block.heading for block in self._blocks)
        while self._blocks and self._blocks[0].heading != until:
            block = self._blocks.pop(0)
            if block.kind == "file":
                path = self._folder / self._localise(block.detail)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(self._localise(block.text))
            elif block.kind == "received":
                self._expect(block, block.text, block.offset, self._received[block.detail])
            elif block.kind == "console":
                for found in _COMMAND.finditer(block.text):
                    self._run(block, found[1], found[2], block.offset + found.start(2))

    def start(self, command):
        """Leave a command running, as systemd would. Return the file that gets its stdout."""
        path = self._folder / f"running-{len(self._running)}.out"
        with path.open("w") as stdout, path.with_suffix(".log").open("w") as stderr:
            process = subprocess.Popen(
                **self._shell(f"exec {command}"), stdout=stdout, stderr=stderr, process_group=0
            )
        self._running.append(process)
        return path

    def interrupt(self):
        """Press Ctrl-C in the terminal of the command that was started last."""
        self._running[-1].send_signal(signal.SIGINT)
        assert self._running[-1].wait(PATIENCE) == 0
        self._running.pop()

    def _run(self, block, command, shown, offset):
        def run_once():
            done = subprocess.run(
                **self._shell(command),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=PATIENCE,
            )
            status = f"[{command} has exited with {done.returncode}]\n" if done.returncode else ""
            return done.stdout + status

        def first_lines():
            assert self._running[-1].poll() is None, stdout.with_suffix(".log").read_text()
            return "".join(stdout.read_text().splitlines(True)[: shown.count("\n")])

        if "keeps running" in block.detail:
            stdout = self.start(command)
            self._expect(block, shown, offset, first_lines)
        else:
            self._expect(block, shown, offset, run_once)

    def _expect(self, block, shown, offset, get_output):
        """Check that `get_output` returns what is shown, in the end if the block allows a wait."""
        marks = block.detail.split(", ")
        may_wait = block.kind == "received" or "repeat" in marks or "keeps running" in marks
        deadline = time.monotonic() + (_UPDATE_SECONDS if _IS_UPDATING else PATIENCE)
        expected = comparable(shown, "figures vary" in marks)
        while True:
            output = self._generalise(get_output())
            if comparable(output, "figures vary" in marks) == expected:
                return
            if not may_wait or time.monotonic() > deadline:
                break
            time.sleep(0.1)
        if not _IS_UPDATING:
            raise AssertionError(
                f"{self._page.name} shows this under {block.heading!r}:\n{shown}\n"
                f"The real output is:\n{output}\nIf that is right, run again with UPDATE_GUIDES=1."
            )
        lines = "".join(f"{line.rstrip()}\n" for line in output.splitlines())
        self._updates.append((offset, shown, lines))

    def _shell(self, command):
        return {
            "args": ["bash", "-c", self._localise(command)],
            "cwd": self._folder,
            "env": os.environ | self._variables,
            "stdin": subprocess.DEVNULL,
        }

    def _localise(self, text):
        for in_guide, in_test in self._replacements.items():
            text = text.replace(in_guide, in_test)
        return text

    def _generalise(self, text):
        for in_guide, in_test in self._replacements.items():
            text = text.replace(in_test, in_guide)
        return text

    def _write_updates(self):
        markdown = self._markdown
        for offset, old, new in reversed(self._updates):
            markdown = markdown[:offset] + new + markdown[offset + len(old) :]
        self._page.write_text(markdown)
