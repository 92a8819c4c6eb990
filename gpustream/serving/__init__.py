"""Listening on TCP: the options, and the server that the API and the `prometheus` sink share."""
