"""Runs relayed jobs, whose ids come through a broker. `worker.publisher` sends those ids."""
