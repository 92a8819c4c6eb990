"""Implements the drop-ins: commands that take another program's flags and run as a pipeline.

A drop-in has no runtime of its own. It turns its flags into a `Plan`, which is an ordinary pipeline
file, and `common.launch` runs or prints that.
"""
