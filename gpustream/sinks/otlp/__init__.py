"""Implements the `otlp` sink, which sends metrics and logs to OpenTelemetry over HTTP."""
