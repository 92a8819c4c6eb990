"""Holds the sinks, which send or serve a pipeline's records. `base` defines their contract."""
