"""Compares the nodes of each running job, which no one node can do.

`view` gathers what the server knows of a job. `suspects` and `stragglers` judge that, and `watch`
raises and ends the alerts `job_stalled` and `job_straggler`.
"""
