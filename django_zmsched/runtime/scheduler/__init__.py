"""Fires schedules, runs them and records what became of each instant."""
