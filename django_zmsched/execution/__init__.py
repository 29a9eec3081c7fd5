"""Calls a handler, and decides what becomes of its job. Start reading at `attempt.py`."""
