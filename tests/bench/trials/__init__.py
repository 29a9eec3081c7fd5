"""Measurements. Each runs in a process of its own, with Django set up for one system."""
