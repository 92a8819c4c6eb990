"""Keeps `top` on the screen, and takes its keys."""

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
_SCROLLS = {b"A": -1, b"k": -1, b"B": 1, b"j": 1, b"5~": -10, b"6~": 10, b" ": 10}
_KEY = re.compile(rb"\x1b[\[O]([0-9;]*.)|(.)", re.DOTALL)
_PLAIN_SPARKS = str.maketrans(SPARKS + "…", "_.-:=+*#~")
_SIGNALS = signal.SIGWINCH, signal.SIGTSTP, signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def show(
    opening: AbstractAsyncContextManager[Fetch], interval: float, once: bool, as_json: bool
) -> None:
    logging.getLogger("gpustream").addHandler(logging.NullHandler())  # the screen says it all
    console = Console(highlight=False)
    is_live = console.is_terminal and not (console.is_dumb_terminal or once or as_json)

    async def run() -> None:
        async with opening as fetch:
            try:
                scene = await _first_scene(fetch)
            except GpustreamError as error:
                failures.append(error)  # raised here, it would come out inside a group
                return
            if is_live:
                await _Live(console, scene).run(fetch, interval)
            else:
                _print(console, scene, as_json)

    failures: list[GpustreamError] = []
    with contextlib.suppress(KeyboardInterrupt):
        anyio.run(run)
    if failures:
        raise failures[0]


async def _first_scene(fetch: Fetch) -> Scene:
    scene, deadline = Scene(), anyio.current_time() + _FIRST_SAMPLE_SECONDS
    scene.update(await fetch())
    while not scene.gpus and anyio.current_time() < deadline:
        await anyio.sleep(0.1)
        scene.update(await fetch())
    return scene


def _print(console: Console, scene: Scene, as_json: bool) -> None:
    if as_json:
        own = scene.overview
        records = [*own.samples, *own.alerts, *own.jobs, *own.components]
        click.echo(jsonl.encode_lines(records), nl=False)
    else:
        width = console.width if console.is_terminal else 160
        console.print(_joined(console, draw(scene, Screen(width)).lines), soft_wrap=True)


def _joined(console: Console, lines: list[Text]) -> Text:
    text = Text("\n", no_wrap=True).join(lines)
    if not console.encoding.startswith("utf"):
        text.plain = text.plain.translate(_PLAIN_SPARKS).encode("ascii", "replace").decode()
    return text


class _Live:
    def __init__(self, console: Console, scene: Scene) -> None:
        self._console, self._scene, self._screen = console, scene, Screen(0)
        self._has_keys = bool(sys.stdin and sys.stdin.isatty())
        self._terminal = contextlib.ExitStack()

    async def run(self, fetch: Fetch, interval: float) -> None:
        with anyio.open_signal_receiver(*_SIGNALS) as signals, self._terminal:
            self._take_terminal()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._follow, fetch, interval)
                if self._has_keys:
                    tasks.start_soon(self._take_keys, tasks.cancel_scope)
                await self._take_signals(signals)
                tasks.cancel_scope.cancel()

    def _take_terminal(self) -> None:
        self._page = self._terminal.enter_context(self._console.screen())
        if self._has_keys:
            self._terminal.enter_context(_keys_at_once())

    def _draw(self) -> None:
        width, height = self._console.size
        lines, skipped = draw(self._scene, self._screen._replace(width=width, height=height))
        self._screen = self._screen._replace(skipped=skipped)
        self._page.update(_joined(self._console, lines))

    async def _follow(self, fetch: Fetch, interval: float) -> None:
        while True:
            self._draw()
            await anyio.sleep(interval)
            try:
                self._scene.update(await fetch())
            except GpustreamError as error:
                self._scene.fail(f"trying again: {error}")

    async def _take_signals(self, signals: AsyncIterator[signal.Signals]) -> None:
        async for number in signals:
            if number == signal.SIGTSTP:
                self._terminal.close()
                os.kill(os.getpid(), signal.SIGSTOP)
                self._take_terminal()
            elif number != signal.SIGWINCH:
                return
            self._draw()

    async def _take_keys(self, everything: anyio.CancelScope) -> None:
        while True:
            await anyio.wait_readable(0)
            if not select.select([0], [], [], 0)[0]:  # the shell has had it, during a Ctrl-Z
                continue
            keys = [special or plain for special, plain in _KEY.findall(os.read(0, 1024))]
            if not keys or {b"q", b"Q", b"\x04"} & {*keys}:
                everything.cancel()
            self._screen = self._screen._replace(
                skipped=self._screen.skipped + sum(_SCROLLS.get(key, 0) for key in keys),
                hides_gpus=self._screen.hides_gpus ^ (b"a" in keys),
            )
            self._draw()


@contextlib.contextmanager
def _keys_at_once() -> Iterator[None]:
    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield
    finally:
        with contextlib.suppress(termios.error):  # the terminal may have gone
            termios.tcsetattr(0, termios.TCSAFLUSH, before)
