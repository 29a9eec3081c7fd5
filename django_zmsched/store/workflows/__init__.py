"""Stores a job's steps, and begins and ends its waits.

An event or a child job's outcome is stored as an `InboxItem` of the waiting job, with `notice_at`
set. `inbox.wake` finds those rows, and wakes the jobs whose wait is over.
"""
