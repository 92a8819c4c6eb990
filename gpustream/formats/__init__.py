"""Converts records to bytes and back. Nothing here opens a file or a socket."""
