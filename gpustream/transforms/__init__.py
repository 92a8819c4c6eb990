"""Holds the transforms, which change, add or drop records on their way to the sinks.

A transform does no I/O and reads no clock. It knows the time only from its records.
"""
