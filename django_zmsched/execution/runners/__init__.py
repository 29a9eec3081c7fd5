"""The places where a handler can run."""
