"""The catalog of fields, and finding one by any of its names."""
