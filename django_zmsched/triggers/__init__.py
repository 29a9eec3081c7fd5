"""Works out when schedules fire, in pure functions that are given the current time."""
