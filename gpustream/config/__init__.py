"""Reads a pipeline file, checks it, and builds its components."""
