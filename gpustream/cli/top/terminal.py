"""Shows `top` on the terminal, and handles its keys and signals."""

import contextlib
import logging
import os
import re
import select
import signal
import sys
import termios
import tty
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager

import anyio
import click
from rich.console import Console
from rich.text import Text

from gpustream.cli.top.drawing import Screen, draw
from gpustream.cli.top.feeds import Fetch
from gpustream.cli.top.scene import Scene
from gpustream.errors import GpustreamError
from gpustream.formats import jsonl
from gpustream.formats.text import SPARKS

_FIRST_SAMPLE_SECONDS = 3.0
# These are the rows that each key scrolls by. A and B end the arrow keys' escape sequences, and
# 5~ and 6~ end those of Page Up and Page Down.
_SCROLLS = {b"A": -1, b"k": -1, b"B": 1, b"j": 1, b"5~": -10, b"6~": 10, b" ": 10}
_KEY = re.compile(rb"\x1b[\[O]([0-9;]*.)|(.)", re.DOTALL)
_PLAIN_SPARKS = str.maketrans(SPARKS + "…", "_.-:=+*#~")
_SIGNALS = signal.SIGWINCH, signal.SIGTSTP, signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def show(
    opening: AbstractAsyncContextManager[Fetch], interval: float, once: bool, as_json: bool
) -> None:
    """Open the feed, and update the screen until the user quits. Off a terminal, print once."""
    # Log lines would spoil the screen, which shows the same problems.
    logging.getLogger("gpustream").addHandler(logging.NullHandler())
    console = Console(highlight=False)
    is_live = console.is_terminal and not (console.is_dumb_terminal or once or as_json)

    async def run() -> None:
        async with opening as fetch:
            try:
                scene = await _first_scene(fetch)
            except GpustreamError as error:
                # If it were raised here, the task group would wrap it in an exception group.
                failures.append(error)
                return
            if is_live:
                await _LiveDisplay(console, scene).run(fetch, interval)
            else:
                _print_once(console, scene, as_json)

    failures: list[GpustreamError] = []
    with contextlib.suppress(KeyboardInterrupt):
        anyio.run(run)
    if failures:
        raise failures[0]


async def _first_scene(fetch: Fetch) -> Scene:
    """Fetch overviews until one has a GPU, for a few seconds at most."""
    scene = Scene()
    deadline = anyio.current_time() + _FIRST_SAMPLE_SECONDS
    scene.update(await fetch())
    while not scene.gpus and anyio.current_time() < deadline:
        await anyio.sleep(0.1)
        scene.update(await fetch())
    return scene


def _print_once(console: Console, scene: Scene, as_json: bool) -> None:
    if as_json:
        overview = scene.overview
        records = [*overview.samples, *overview.alerts, *overview.jobs, *overview.components]
        click.echo(jsonl.encode_lines(records), nl=False)
    else:
        width = console.width if console.is_terminal else 160
        console.print(_joined(console, draw(scene, Screen(width)).lines), soft_wrap=True)


def _joined(console: Console, lines: list[Text]) -> Text:
    """Join the lines, and reduce them to ASCII if the terminal does not take Unicode."""
    text = Text("\n", no_wrap=True).join(lines)
    if not console.encoding.startswith("utf"):
        text.plain = text.plain.translate(_PLAIN_SPARKS).encode("ascii", "replace").decode()
    return text


class _LiveDisplay:
    """This redraws the full screen at each interval, key press and change of size."""

    def __init__(self, console: Console, scene: Scene) -> None:
        self._console, self._scene, self._screen = console, scene, Screen(0)
        self._has_keys = bool(sys.stdin and sys.stdin.isatty())
        self._terminal = contextlib.ExitStack()

    async def run(self, fetch: Fetch, interval: float) -> None:
        """Show the display until a key or a signal ends it, and then restore the terminal."""
        with anyio.open_signal_receiver(*_SIGNALS) as signals, self._terminal:
            self._enter_full_screen()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._keep_updating, fetch, interval)
                if self._has_keys:
                    tasks.start_soon(self._handle_keys, tasks.cancel_scope)
                await self._handle_signals(signals)
                tasks.cancel_scope.cancel()

    def _enter_full_screen(self) -> None:
        self._page = self._terminal.enter_context(self._console.screen())
        if self._has_keys:
            self._terminal.enter_context(_unbuffered_keys())

    def _draw(self) -> None:
        width, height = self._console.size
        lines, skipped = draw(self._scene, self._screen._replace(width=width, height=height))
        self._screen = self._screen._replace(skipped=skipped)
        self._page.update(_joined(self._console, lines))

    async def _keep_updating(self, fetch: Fetch, interval: float) -> None:
        while True:
            self._draw()
            await anyio.sleep(interval)
            try:
                self._scene.update(await fetch())
            except GpustreamError as error:
                self._scene.fail(f"trying again: {error}")

    async def _handle_signals(self, signals: AsyncIterator[signal.Signals]) -> None:
        """Redraw on a resize, give the terminal back during a Ctrl-Z, and return on the rest."""
        async for number in signals:
            if number == signal.SIGTSTP:
                self._terminal.close()
                os.kill(os.getpid(), signal.SIGSTOP)
                self._enter_full_screen()
            elif number != signal.SIGWINCH:
                return
            self._draw()

    async def _handle_keys(self, display_scope: anyio.CancelScope) -> None:
        while True:
            await anyio.wait_readable(0)
            if not select.select([0], [], [], 0)[0]:
                # The shell has read the input while `top` was suspended by Ctrl-Z.
                continue
            keys = [special or plain for special, plain in _KEY.findall(os.read(0, 1024))]
            if not keys or {b"q", b"Q", b"\x04"} & {*keys}:
                display_scope.cancel()
            self._screen = self._screen._replace(
                skipped=self._screen.skipped + sum(_SCROLLS.get(key, 0) for key in keys),
                hides_gpus=self._screen.hides_gpus ^ (b"a" in keys),
            )
            self._draw()


@contextlib.contextmanager
def _unbuffered_keys() -> Iterator[None]:
    """Have the terminal deliver each key as it is pressed, without echoing it."""
    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield
    finally:
        with contextlib.suppress(termios.error):  # The terminal may have closed.
            termios.tcsetattr(0, termios.TCSAFLUSH, before)
