"""Holds every change to a job. Start with `lifecycle`."""
