"""Reads AMD GPUs through the amdsmi library and its Python wrapper.

Depending on the wrapper's version and on the board, "not supported" comes as an exception, "N/A",
all ones, a missing key or a plain 0.
"""
