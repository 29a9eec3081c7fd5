"""Holds every change to the tables, one file a subject. Start at `jobs/lifecycle.py`."""
