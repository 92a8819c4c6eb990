"""The `influxdb` sink, for versions 1, 2 and 3."""
