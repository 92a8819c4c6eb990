"""Makes up a cluster for `gpustream server --demo`. Every record has the tag `simulated`.

`nodes` makes up the hardware and its readings, `workload` the jobs, and `faults` what goes wrong.
`run` gives their records to the server, just as agents would.
"""
