"""Holds all the code that changes the tables. Start reading at `jobs/lifecycle.py`."""
