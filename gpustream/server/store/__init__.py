"""Keeps a cluster's history in one SQLite file. `schema.sql` is its format.

`database` owns the file and the threads. Each other module has the statements for a few tables, as
plain functions of a connection, which block.
"""
