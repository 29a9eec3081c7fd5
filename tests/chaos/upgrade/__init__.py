"""From the last release to this tree and back.

`tasks`, `rows`, `spans` and `callers` run on both.
"""
