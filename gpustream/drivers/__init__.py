"""Vendor libraries behind one protocol, run in a child process.

Vendor calls can hang for good or crash, and only a process can be abandoned. Everything here but
`supervisor` and `process` runs in that child, and imports as little as it can.
"""
