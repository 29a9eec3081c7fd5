"""One call of a handler, and what follows from it. Start at `attempt`."""
