"""The options of the `influxdb` sink."""

from typing import Annotated, Literal

from gpustream.net.http import server_url
from gpustream.options import OptionError
from gpustream.sinks.http import HttpOptions


def _url(text: str) -> str:
    return server_url(text, "http://influx:8086", "write|write_lp|api/v2")


class InfluxOptions(HttpOptions):
    url: Annotated[str, _url]
    """The server, with any path prefix. Redirects are not followed."""
    org: str | None = None
    """For InfluxDB 2. InfluxDB 3 needs none."""
    bucket: str | None = None
    """For InfluxDB 2 and 3, with `token`. A sink needs either this or `database`."""
    database: str | None = None
    """For InfluxDB 1.x, with `username` and `password`."""
    retention_policy: str | None = None
    """For 1.x. Default: the database's own."""
    create_database: bool = True
    """For 1.x: creates the database if it is missing."""
    compression: Literal["gzip", "none"] = "gzip"
    """Of each request's body."""

    def __post_init__(self) -> None:
        if bool(self.bucket) == bool(self.database):
            raise OptionError("needs either `bucket` (InfluxDB 2 and 3) or `database` (1.x)")
        strangers = (
            ("retention_policy", "username", "password") if self.bucket else ("org", "token")
        )
        for key in strangers:
            if getattr(self, key):
                other = "`database` (1.x)" if self.bucket else "`bucket` (2 and 3)"
                raise OptionError(f"this goes with {other}", key)
        self.check_against([self.url])

    @property
    def target(self) -> str:
        """The name of the bucket or the database, whichever is given."""
        return self.bucket or self.database or ""
