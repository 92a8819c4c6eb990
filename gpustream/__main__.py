"""Runs the command line as `python -m gpustream`."""

from gpustream.cli.main import main

main(prog_name="gpustream")
