"""Keeps queued records and the pipeline's state on disk, so that they survive a restart.

- `store` decides when to save, and when sinks may see a record. Read it first.
- `queue`, `queue_set` and `set_aside` hold the sinks' records. They do no I/O.
- `disk_writer` carries out a save. It writes records with `spool.files`, and the state with
  `database`.
"""
