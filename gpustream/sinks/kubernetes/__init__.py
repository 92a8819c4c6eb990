"""Implements the `kubernetes` sink, which tells Kubernetes about the state of a node's GPUs."""
