"""Claims jobs, runs them and stores their results."""
