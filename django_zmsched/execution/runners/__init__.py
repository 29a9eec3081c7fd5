"""The ways to run a handler: in a thread, on the event loop, inline, or in a child process."""
