import time


def until(condition, timeout=30, explain=None):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Still false after {timeout} s. {explain() if explain else ''}")
        time.sleep(0.01)
    return value
