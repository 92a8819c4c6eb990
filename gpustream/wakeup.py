"""Lets one task tell other tasks that something has changed."""

import anyio


class Signal:
    """This is an event that can be notified many times.

    A notification is lost if no task is waiting. So a task checks its condition before it waits,
    and again after it is woken.
    """

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def notify(self) -> None:
        """Wake every task that is waiting now."""
        if event := self._event:
            self._event = None
            event.set()

    async def wait(self) -> None:
        """Wait for the next call of `notify`."""
        self._event = self._event or anyio.Event()
        await self._event.wait()
