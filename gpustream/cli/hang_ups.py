"""SIGHUP asks for a reload, but it is also how a process learns that its terminal has closed."""

import os
import signal


class HangUps:
    """Create this before the slow imports, or an early request to reload would end the process."""

    def __init__(self, can_reload: bool) -> None:
        is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._needs_terminal = not is_under_nohup and _has_terminal()
        self.came_early = False
        """Whether one came before the pipeline ran."""
        if can_reload:
            signal.signal(signal.SIGHUP, self._note)

    def terminal_has_closed(self) -> bool:
        return self._needs_terminal and not _has_terminal()

    def _note(self, *_: object) -> None:
        self.came_early = True


def _has_terminal() -> bool:
    """A process loses its controlling terminal when that is hung up."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
