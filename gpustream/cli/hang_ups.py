"""Tells the two meanings of SIGHUP apart: a request to reload, and a terminal that has closed."""

import os
import signal


class HangUps:
    """This catches SIGHUP during start-up, and remembers whether the process had a terminal.

    Create it before the slow imports, or an early request to reload would end the process.
    """

    def __init__(self, can_reload: bool) -> None:
        is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._needs_terminal = not is_under_nohup and _has_terminal()
        self.came_early = False
        """This is true if a SIGHUP came before the pipeline was running."""
        if can_reload:
            signal.signal(signal.SIGHUP, self._note_early_signal)

    def terminal_has_closed(self) -> bool:
        """Return whether the process has lost its terminal, and is not running under nohup."""
        return self._needs_terminal and not _has_terminal()

    def _note_early_signal(self, *_: object) -> None:
        self.came_early = True


def _has_terminal() -> bool:
    """Return whether the process has a controlling terminal, which it loses on a hang-up."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
