"""Workflows: the steps and waits (`ctx.step()`, `ctx.sleep()`...), here known as "calls".

`api` checks a call's arguments and passes it to `calling`. `history` finds what earlier runs stored
for it, `steps` or `waits` carries it out, and `run` writes the checkpoints. If an async handler has
several asyncio tasks, `tasks` tracks them, `branches` orders their calls, and `bystanders` watches
the tasks that are in no call.
"""
