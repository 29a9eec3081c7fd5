"""For `make demo`, where Ctrl-C should not wait long for jobs that are slow on purpose."""

from testproject.settings import *  # noqa: F403

# Imports get one slot in each replica, so that their turns are slow enough to watch.
ZMSCHED = {"GRACE": 3, "QUEUES": {"imports": {"concurrency": 1}}}
