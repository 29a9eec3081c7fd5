"""The threads of a replica. Start at `scheduler` and `worker`."""
