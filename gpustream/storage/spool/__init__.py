"""Keeps a sink's queue on disk, in small files that are appended to, read back and deleted.

The parts, from the largest to the smallest, are these:

- A *lane* (`lane.py`) holds one class of a queue's records, in order: alerts, events and jobs, or
  samples. It is a list of segments.
- A *segment* (`segment.py`) is a run of consecutive records, of about 512 KiB at most. It gets a
  file if it is still queued at a save. Once it is full and saved it leaves memory, unless it is
  near the front of its lane. So a backlog of any length keeps only its two ends in memory.
- A *frame* (`frames.py`) is up to 128 records of one kind, packed together. In memory it is wrapped
  in a *chunk*, which adds its commit number and its time of arrival.
- A *manifest* (`segment.py`) says which of a file's records are committed and still queued. It is
  kept in state.db, so one transaction covers the queues and the pipeline's state. Sending records
  only changes the manifest; the file is deleted when none of its records is left.

Only `files.py` touches the disk. The other modules say what is to be written, read or deleted, and
are told the result.

A segment's file is `spool/<sink>/<number><suffix>` in the state folder. The number has 20 digits,
and rises from one file to the next. The suffix is `.samples`, `.events` or, for alerts, `.urgent`.
Each `.urgent` file has an identical `.copy`. A file is a series of frames, with no header of its
own. A frame is laid out as follows, with little-endian numbers:

  bytes  content
  4      0x89 and "GS1", where the 1 is the version of the format
  4      the CRC-32 of the rest of the frame
  1      the records' kind, as a position in `records.KINDS`
  2      the number of records
  4      the sequence number of the first record
  8      the time of the first record, in microseconds
  4      the size of the payload
  ...    the payload: the records as a MessagePack array

Each frame can be checked alone, so damage costs only the frames that it touches.

In state.db, the key `spool/<sink>/<file>` holds a file's manifest, and `spool/<sink>/books` holds
the queue's counts and its set-aside records.
"""
