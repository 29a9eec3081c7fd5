"""Holds jobs back under their limits, and lets them through."""
