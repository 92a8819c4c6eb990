"""Implements the `gpustream` command.

`main` and the `*_commands` modules declare the commands and their flags, and import almost nothing,
so that `--help` is instant. The work of a command is in the module of its name, which is imported
only when the command runs. `lifecycle` runs a pipeline as a process, and `client` talks to a
running agent.
"""
