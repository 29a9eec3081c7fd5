"""Benchmarks beside other job queues. Run `python -m tests.bench --help`."""
