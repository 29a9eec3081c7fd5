"""Calendar arithmetic, in pure functions that take the instant."""
