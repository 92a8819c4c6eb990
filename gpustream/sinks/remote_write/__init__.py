"""Implements the `remote_write` sink, which pushes the `prometheus` sink's series to a store."""
