"""Shares each GPU driver among those who read it, and turns its readings into samples.

A *watch* asks for some fields of some GPUs at an interval. An `Engine` merges all the watches on
one driver into one plan of polls, and gives each subscriber its part of the results. There are two
kinds of subscriber: a `Feed`, which serves a pipeline's source, and a `Watch`, which serves a
program that uses the Python library. An `EnginePool` opens each driver once.
"""
