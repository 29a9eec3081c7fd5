"""Work for the tests of logs, traces and Sentry, which name this module in MODULES."""

import logging

from django_zmsched import Fixed, Snooze, cron, interval, job

logger = logging.getLogger(__name__)

#: In pieces, because Sentry sends the source around each frame.
MARKER = "".join(["top", "secret", "marker"])


@job(name="child")
async def child(secret):
    logger.warning("in the child")
    return secret


@job(name="flaky", backoff=Fixed(0))
def flaky(ctx, secret):
    logger.warning("in the parent")
    if ctx.attempt == 1:
        raise ValueError("the first attempt fails")
    child.enqueue(secret)
    return secret


@job(name="snoozer")
def snoozer():
    raise Snooze(after=3600)


@job(name="slow", timeout=0.05, attempts=1)
def slow(ctx, secret):
    ctx.signal.wait(30)
    ctx.signal.raise_if_aborted()


@cron("30 1 11 * * WED-SUN", name="Plain.Nightly", runs="once-per-cluster", time_zone="CET")
def nightly():
    child.enqueue(MARKER)


@interval(90, name="durable", runs="once-per-cluster", payload={"secret": MARKER})
@job(name="doomed", attempts=1)
def doomed(secret):
    raise KeyError("doomed")


@interval(90, name="local", runs="once-per-replica")
def local():
    pass
