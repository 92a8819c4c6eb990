"""Defines the options of the `alertmanager` sink."""

from typing import Annotated

from gpustream.net.http import server_url
from gpustream.options import Duration, OptionError, Span, between, not_empty
from gpustream.records import Record
from gpustream.sinks.http import PostOptions
from gpustream.units import format_duration

_DAY_SECONDS = 86_400.0


def _url(text: str) -> str:
    return server_url(text, "http://alertmanager:9093", r"api/v\d(/alerts)?")


class AlertmanagerOptions(PostOptions):
    """These are the options of the `alertmanager` sink."""

    url: Annotated[tuple[Annotated[str, _url], ...], not_empty]
    """The server's URL, or that of every member of a cluster. A write succeeds once any member has
    accepted it."""
    resend_interval: Annotated[Duration, between(0.1, 3600, format_duration)] = 30.0
    """How often the firing alerts are sent again, since Alertmanager forgets them when it restarts.
    If none is firing, an empty list is sent to check that the server answers."""
    expire_after: Span | None = None
    """How long Alertmanager keeps an alert firing after the last post, as when the node has died.
    It must be at least twice `resend_interval`. Default: `3d` for a critical alert, and `1d` for
    others."""
    linger: Span = 360.0
    """How long an alert that began and ended during an outage is shown as firing, since otherwise
    nobody would be notified. Keep it above the route's `group_wait` and `group_interval`."""

    def __post_init__(self) -> None:
        self.check_against(self.url)
        if self.records not in (None, ("alert",)):
            raise OptionError("Alertmanager takes only alerts", "records")
        if self.expire_after is not None and self.expire_after < 2 * self.resend_interval:
            raise OptionError("must be at least twice `resend_interval`", "expire_after")

    def lifetime(self, alert: Record) -> float:
        """Return how many seconds Alertmanager should keep the alert firing with no reminder."""
        is_critical = alert.tags.get("severity") == "critical"
        return self.expire_after or (3 * _DAY_SECONDS if is_critical else _DAY_SECONDS)
