"""Holds the `jobs` source, and the finders through which it discovers jobs."""
