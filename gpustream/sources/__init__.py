"""Holds the sources, which bring records into a pipeline."""
