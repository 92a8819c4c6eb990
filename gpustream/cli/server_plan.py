"""Turns the flags of `gpustream server` into the pipeline that it runs."""

import os
from typing import Any

from gpustream.cli.drop_ins.common import Plan, WithVariables
from gpustream.errors import GpustreamError
from gpustream.net.listen_options import parse_address
from gpustream.sources.server import is_loopback

_TOKEN_VARIABLES = {"agent_token": "GPUSTREAM_AGENT_TOKEN", "user_token": "GPUSTREAM_TOKEN"}
_FLAGS = {"listen": "--listen", "brokers": "--brokers", "topic": "--topic", "demo": "--demo"}
_FLAGS |= {"cert": "--tls-cert", "key": "--tls-key", "state_dir": "--state-dir"}
_FLAGS |= {key: f"${variable}" for key, variable in _TOKEN_VARIABLES.items()}


def make(flags: dict[str, Any]) -> Plan:
    """Return the plan for these flags. Raise GpustreamError if they do not go together."""
    source: dict[str, Any] = {"type": "server", "listen": flags["listen"]}
    for key, variable in _TOKEN_VARIABLES.items():
        if os.environ.get(variable):
            source[key] = WithVariables(f"${{{variable}}}")
    _require_tokens_off_loopback(source)
    if flags["tls_key"] and not flags["tls_cert"]:
        raise GpustreamError("--tls-key needs --tls-cert")
    if flags["tls_cert"]:
        source["tls"] = {"cert": flags["tls_cert"], "key": flags["tls_key"]}
    if bool(flags["brokers"]) != bool(flags["topic"]):
        raise GpustreamError("to read from Kafka, give both --brokers and --topic")
    if flags["brokers"]:
        brokers = flags["brokers"].replace(",", " ").split()
        source["kafka"] = {"brokers": brokers, "topic": flags["topic"]}
    if flags["demo"]:
        source["demo"] = True
    document = {
        "name": "server",
        "state_dir": flags["state_dir"],
        "sources": [source],
        "sinks": [{"type": "stdout", "format": "text", "records": ["alert"]}],
    }
    return Plan(document, [], _FLAGS, keeps_state=not flags["demo"])


def _require_tokens_off_loopback(source: dict[str, Any]) -> None:
    try:
        address = parse_address(source["listen"])
    except ValueError as error:
        raise GpustreamError(f"--listen: {error}") from None
    if not is_loopback(address.host) and not source.keys() >= _TOKEN_VARIABLES.keys():
        raise GpustreamError(
            f"other machines could reach {address}, so the server needs two tokens in its "
            "environment: $GPUSTREAM_AGENT_TOKEN for the agents, and $GPUSTREAM_TOKEN for people; "
            "make each with `openssl rand -hex 24`"
        )
