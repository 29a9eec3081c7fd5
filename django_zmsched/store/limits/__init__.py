"""Holding jobs back, and letting them through."""
