"""Holds the catalog of fields, and finds a field by any of its names."""
