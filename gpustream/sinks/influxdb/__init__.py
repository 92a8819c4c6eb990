"""Implements the `influxdb` sink, for InfluxDB 1, 2 and 3."""
