"""Steps and waits.

`api` reads a call's arguments, and `calling` makes it: `history` finds what earlier runs have
recorded for it, `steps` or `waits` carries it out, and `run` writes the checkpoints. While an async
handler has several `tasks`, `branches` decides when each call begins and when it is answered, and
`bystanders` tells it whether those that are in no call may yet make one.
"""
