"""Serves a running agent's control socket and its REST API."""
