"""How one task tells others that something has changed."""

import anyio


class Signal:
    """Wakes whoever waits. They look again at what they were waiting for."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def notify(self) -> None:
        if event := self._event:
            self._event = None
            event.set()

    async def wait(self) -> None:
        self._event = self._event or anyio.Event()
        await self._event.wait()
