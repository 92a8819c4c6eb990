"""The `jobs` source, and its ways of finding jobs."""
