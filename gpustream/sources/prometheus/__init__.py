"""The `prometheus` source."""
