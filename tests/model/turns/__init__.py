"""A model of who starts next: fair keys, priorities, several limits and their sizes.

A program is a list of actions. Its jobs stay in their slots until an action ends them.
"""
