"""Reads saved samples: gpustream's JSON lines and CSV, and the logs of the vendors' tools.

`reader.Recording` is the way in. It asks `detect` which `Table` can read the file.
"""
