"""Implements the `kafka` sink."""
