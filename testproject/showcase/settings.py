"""For `make demo`, where Ctrl-C should not wait long for jobs that are slow on purpose."""

from testproject.settings import *  # noqa: F403

ZMSCHED = {"GRACE": 3}
