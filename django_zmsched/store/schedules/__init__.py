"""Stores schedules' definitions, cursors, runs and leases."""
