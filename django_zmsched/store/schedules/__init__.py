"""Stores schedules' definitions, next instants, runs and leases."""
