"""Holds the HTTP, TLS and Kafka plumbing that components share, for clients and servers."""
