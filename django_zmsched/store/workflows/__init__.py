"""Stores a job's steps, and begins and ends its waits.

Whatever may end a wait becomes an item in the job's inbox, with a notice: an event when it is sent,
and a child's end when `children.deliver` has seen it. `inbox.wake` follows the notices.
"""
