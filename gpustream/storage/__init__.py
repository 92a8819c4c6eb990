"""Keeps queued records and the pipeline's state on disk, so that they survive a restart."""
