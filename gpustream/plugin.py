"""Exports all that a package needs to add a source, a transform or a sink.

docs/reference/plugins.md explains how to write one.
"""

from gpustream.component import Check
from gpustream.fields.lookup import FieldName
from gpustream.options import Duration, OptionError, Options, Secret, Size
from gpustream.records import Record
from gpustream.sinks.base import (
    PartlyRejected,
    Rejected,
    Retry,
    Sink,
    SinkOptions,
    Unavailable,
    View,
    ViewOptions,
)
from gpustream.sinks.current import CurrentState
from gpustream.sources.base import Batch, Source, SourceContext, SourceOptions
from gpustream.transforms.base import Transform, TransformOptions

__all__ = [
    "Batch",
    "Check",
    "CurrentState",
    "Duration",
    "FieldName",
    "OptionError",
    "Options",
    "PartlyRejected",
    "Record",
    "Rejected",
    "Retry",
    "Secret",
    "Sink",
    "SinkOptions",
    "Size",
    "Source",
    "SourceContext",
    "SourceOptions",
    "Transform",
    "TransformOptions",
    "Unavailable",
    "View",
    "ViewOptions",
]
