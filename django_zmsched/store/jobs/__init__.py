"""Every change to a job. Start with `lifecycle`."""
