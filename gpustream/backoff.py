"""Works out how long to pause before something that has failed is tried again."""

from typing import NamedTuple

# Doubling stops here, long after any pause has reached its limit, so that it cannot overflow.
_MOST_DOUBLINGS = 32


class Backoff(NamedTuple):
    """The pause starts at `first` seconds and doubles after each failure, up to `longest`."""

    first: float
    longest: float

    def pause(self, failures: int) -> float:
        """Return the seconds to wait after this many failures in a row."""
        return min(self.first * 2.0 ** min(failures - 1, _MOST_DOUBLINGS), self.longest)
