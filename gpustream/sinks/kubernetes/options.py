"""Defines the options of the `kubernetes` sink."""

import re
from typing import Annotated, Literal

from gpustream.net.kubernetes_access import ApiAccess
from gpustream.options import Duration, OptionError, Span, between
from gpustream.sinks.base import ViewOptions
from gpustream.units import format_duration


def _dns_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", text):
        raise ValueError("expected a DNS name in lower case")
    return text


class KubernetesOptions(ApiAccess, ViewOptions):
    """These are the options of the `kubernetes` sink."""

    node: Annotated[str, _dns_name] | None = None
    """The node's name. Default: the pipeline's host, in lower case."""
    conditions: bool = False
    """Whether to write the node condition `GPUProblem`, and Events on the node and its pods."""
    condition_severity: Literal["warning", "critical"] = "critical"
    """The lowest severity of a fault that makes the condition true."""
    silence_when_cordoned: bool = False
    """Whether the node silences its own pages for as long as it is cordoned."""
    annotations: bool = True
    """Whether to write the annotations that give each GPU's memory and load."""
    style: Literal["gpustream", "alnair"] = "gpustream"
    """The keys and units of the annotations. `alnair` gives those of that program."""
    prefix: Annotated[str, lambda text: _dns_name(text.removesuffix("/"))] | None = None
    """The prefix of each annotation's name. Default: `gpustream`, or `ai.centaurus.io` for
    `alnair`."""
    interval: Annotated[Duration, between(0.1, 86400, format_duration)] = 30.0
    """The shortest time between two patches of the annotations, and between two checks of
    whether the node is cordoned."""
    window: Span = 120.0
    """The time over which peak utilisation is taken."""

    def __post_init__(self) -> None:
        if not (self.annotations or self.conditions or self.silence_when_cordoned):
            raise OptionError("it would do nothing; set `conditions: true`", "annotations")
