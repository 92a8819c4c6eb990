"""Evaluates alert rules against the stream of records, and fires and resolves their alerts."""
