"""A sink's queue on disk: files of up to a MiB, each written once, read once and deleted."""
