"""Schedules' definitions, cursors, runs and leases."""
