"""Defines the options of the `influxdb` sink."""

from typing import Annotated, Literal

from gpustream.net.http import server_url
from gpustream.options import OptionError
from gpustream.sinks.http import HttpOptions


def _url(text: str) -> str:
    return server_url(text, "http://influx:8086", "write|write_lp|api/v2")


class InfluxOptions(HttpOptions):
    """These are the options of the `influxdb` sink. `bucket` or `database` selects the API."""

    url: Annotated[str, _url]
    """The server's URL, with any path prefix. Redirects are not followed."""
    org: str | None = None
    """The organisation, for InfluxDB 2. InfluxDB 3 needs none."""
    bucket: str | None = None
    """The bucket in InfluxDB 2, or the database in InfluxDB 3. It goes with `token`. A sink needs
    either this or `database`."""
    database: str | None = None
    """The database in InfluxDB 1.x. It goes with `username` and `password`."""
    retention_policy: str | None = None
    """The retention policy in InfluxDB 1.x. Default: the database's default policy."""
    create_database: bool = True
    """Whether to create a missing database, in InfluxDB 1.x."""
    compression: Literal["gzip", "none"] = "gzip"
    """The compression of each request's body."""

    def __post_init__(self) -> None:
        if bool(self.bucket) == bool(self.database):
            raise OptionError("needs either `bucket` (InfluxDB 2 and 3) or `database` (1.x)")
        misplaced = (
            ("retention_policy", "username", "password") if self.bucket else ("org", "token")
        )
        for key in misplaced:
            if getattr(self, key):
                other = "`database` (1.x)" if self.bucket else "`bucket` (2 and 3)"
                raise OptionError(f"this goes with {other}", key)
        self.check_against([self.url])

    @property
    def target(self) -> str:
        """This is the name of the bucket or of the database, whichever is given."""
        return self.bucket or self.database or ""
