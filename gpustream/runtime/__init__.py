"""Runs a pipeline: it reads the sources, applies the transforms and feeds the sinks."""
