"""Runs a job in a child process, under a small "keeper" process that can always kill it.

    replica --- keeper --- child --- whatever the handler starts

`runner`, `pool`, `child` and `memory` run in the replica; `serving`, `execution` and `interrupts`
run in the child. `program` starts a child, and `messages` defines what the two send each other.
"""
