"""Runs a job in a process of its own.

    replica --- keeper --- child --- whatever the handler starts

`runner`, `pool`, `child` and `memory` are the replica's side, and `serving`, `execution` and
`interrupts` the child's. `program` says how a child is started, and `messages` what the two say.
"""
