"""The probes and metrics of `runscheduler --http`."""
