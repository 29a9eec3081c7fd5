"""`make chaos`: replicas under load and under faults, and then an audit of the database."""
