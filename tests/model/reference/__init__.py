"""What workflows, batches, keys and limits promise, written from the manual.

A workflow here runs once, from top to bottom, and has no checkpoints to find again. That the
product's many runs amount to the same is the promise.
"""
