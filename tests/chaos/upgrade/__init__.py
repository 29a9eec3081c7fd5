"""From release 1.0 to this tree and back. `tasks`, `rows` and `callers` run on both."""
