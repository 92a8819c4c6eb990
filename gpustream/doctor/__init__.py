"""Implements `gpustream doctor`, which checks gpustream against the machine that it runs on.

Nothing here changes a GPU. `examination` runs the steps: `survey` polls the GPUs, `comparison`
checks the readings against the vendor's tool, `blind_rules` finds the rules that cannot fire, and
`recording` times and records the calls into the vendor's library.
"""
