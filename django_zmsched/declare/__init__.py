"""Reads and checks the jobs and schedules that users declare. It needs no Django set-up."""
