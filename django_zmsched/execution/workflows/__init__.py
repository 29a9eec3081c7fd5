"""Steps and waits. `api` reads a call's arguments, `steps` or `waits` carries it out, and `run`
keeps the checkpoints.
"""
