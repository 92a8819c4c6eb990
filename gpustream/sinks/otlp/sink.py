"""Posts samples as metrics, and all other records as logs, by the rules of OTLP over HTTP.

OTLP allows a retry only after 429, 502, 503, 504 or a lost connection. Any other failure is final,
even 500, and so is a partial success, which does not say what was refused. The records of such a
request are never sent again, and all of them go to the dead letters.
"""

import logging
from typing import Annotated, Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from isal import igzip
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceResponse,
)

from gpustream.component import Check
from gpustream.net.http import Answer, server_url
from gpustream.records import Record
from gpustream.sinks.base import Blocked, PartlyRejected, Rejected, Sink, Unavailable
from gpustream.sinks.http import Poster, PostOptions, is_about_set_up
from gpustream.sinks.otlp import messages
from gpustream.throttle import Throttle
from gpustream.wording import shorten

logger = logging.getLogger(__name__)

_PROTOBUF = "application/x-protobuf"
_RETRYABLE = (429, 502, 503, 504)
_RESPONSES: dict[str, Any] = {
    "metrics": ExportMetricsServiceResponse,
    "logs": ExportLogsServiceResponse,
}
_RECORDS_WITHOUT_SIGNAL = {"metrics": "[event, alert, job]", "logs": "[sample]"}


def _url(text: str) -> str:
    return server_url(text, "http://collector:4318", "v1/(metrics|logs|traces)")


class OtlpOptions(PostOptions):
    """These are the options of the `otlp` sink."""

    url: Annotated[str, _url]
    """The receiver's URL for OTLP over HTTP, usually on port 4318. `/v1/metrics` and `/v1/logs` are
    added to it."""

    def __post_init__(self) -> None:
        self.check_against([self.url])


class Otlp(Sink):
    """This sink exports each batch in at most two requests, one for each signal."""

    options: OtlpOptions
    # With every field watched, this many samples stay within a collector's default of 20 MiB.
    most_at_once = 500
    ping_interval = 60.0

    def __init__(self, options: OtlpOptions) -> None:
        super().__init__(options)
        headers = {"content-type": _PROTOBUF, "content-encoding": "gzip"}
        self._posters = {
            signal: Poster(f"{options.url}/v1/{signal}", options, protocol_headers=headers)
            for signal in _RESPONSES
        }
        self._starts = messages.CounterStarts()
        self._warnings = Throttle()

    def check(self, check: Check) -> None:
        self.options.check_tls(check)

    async def probe(self, host: str) -> str:
        signals = {"metrics" if kind == "sample" else "logs" for kind in self.kinds()}
        try:
            for signal in sorted(signals, reverse=True):
                if why := await self._export(signal, b""):
                    raise Unavailable(why)
        finally:
            await self.close()
        return f"it takes an empty request of {' and of '.join(sorted(signals, reverse=True))}"

    async def write(self, records: list[Record]) -> None:
        logs = [record for record in records if record.kind != "sample"]
        samples = [record for record in records if record.kind == "sample"]
        why_logs = logs and await self._export("logs", messages.logs_request(logs))
        why_samples = None
        if samples:
            body, changes = messages.metrics_request(samples, self._starts)
            why_samples = await self._export("metrics", body)
            self._starts |= changes
        if why := why_logs or why_samples:
            refused = (why_samples if each.kind == "sample" else why_logs for each in records)
            raise PartlyRejected(why, [at for at, is_refused in enumerate(refused) if is_refused])

    async def ping(self) -> None:
        await self._posters["logs"].ping()

    async def close(self) -> None:
        for poster in self._posters.values():
            await poster.close()

    async def _export(self, signal: str, body: bytes) -> str | None:
        """Post one request. Return why it was refused for good, in whole or in part, if it was."""
        poster = self._posters[signal]
        answer = await poster.send(igzip.compress(body, compresslevel=1))
        if 200 <= answer.status < 300:
            return self._partial_failure(signal, answer)
        message = poster.explain(answer, _status_message(answer))
        if answer.status == 404:  # A store may take only one signal, which must go on.
            advice = f"if it takes no {signal}, set `records: {_RECORDS_WITHOUT_SIGNAL[signal]}`"
            raise Blocked(f"{message}; {advice}")
        if answer.status in _RETRYABLE or is_about_set_up(answer):
            raise Unavailable(message, answer.retry_after())
        if answer.status == 413:  # Nothing was stored, so smaller requests may be tried.
            raise Rejected(message)
        return message

    def _partial_failure(self, signal: str, answer: Answer) -> str | None:
        try:
            partial: Any = _RESPONSES[signal].FromString(answer.body).partial_success
        except DecodeError:
            return None
        count = (
            partial.rejected_data_points if signal == "metrics" else partial.rejected_log_records
        )
        said = shorten(self.options.redact(partial.error_message), 300)
        if count:
            what = "data points" if signal == "metrics" else "log records"
            return f"the receiver refused {count:,} {what}, and does not say which: {said}"
        if said and self._warnings.allows():
            logger.warning("%s: the receiver warns: %s", self.options.name, said)
        return None


def _status_message(answer: Answer) -> str | None:
    """Return the text of a `google.rpc.Status`, which is its field 2, if the body is one.

    That class comes only in a large package, so the body is read as a message of unknown fields.
    """
    if _PROTOBUF not in answer.headers.get("Content-Type", ""):
        return None
    try:
        fields = UnknownFieldSet(Empty.FromString(answer.body))
    except DecodeError:
        return None
    texts = (
        each.data for each in fields if each.field_number == 2 and isinstance(each.data, bytes)
    )
    return next(texts, b"").decode(errors="replace")
