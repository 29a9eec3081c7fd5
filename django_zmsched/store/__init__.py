"""Every query and every change of state, one file a subject. Start at `lifecycle`."""
