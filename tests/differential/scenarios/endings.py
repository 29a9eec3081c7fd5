"""Ends that the task's own process does not report."""

from tests.differential.differences import IS_OLD
from tests.differential.project import celery_app, tasks

from .listing import scenario


@scenario("endings")
def time_limits(stage):
    yield "caught", stage.run("caught", tasks.gentle, True)
    yield "not caught", stage.run("not caught", tasks.gentle, False)
    yield "hard", stage.run("hard", tasks.stubborn, link_error=tasks.errback.s())
    stage.hear("task_failure", "hard"), stage.settle()


@scenario("endings", "packed")
def lost_process(stage):
    yield "early", stage.run("early", tasks.dies, "early", link_error=tasks.errback.s())
    stage.hear("task_failure", "early")


@scenario("endings")
def lost_late(stage):
    yield "late", stage.run("late", tasks.dies_late, "late")
    stage.hear("task_failure", "late")
    yield "requeued", stage.run("requeued", tasks.dies_and_returns, "requeued")
    if not IS_OLD:  # An older worker never reports this one.
        yield "exit", stage.run("exit", tasks.exits)
        stage.hear("task_failure", "exit")
        yield "exit, requeued", stage.run("exit again", tasks.exits_and_returns, "exited")


@scenario("endings")
def rejecting(stage):
    refused = stage.send("refused", tasks.rejects)
    stage.hear("task_postrun", "refused"), stage.settle()
    yield "refused", refused.state
    yield "requeued", stage.run("requeued", tasks.rejects, "rejected")


@scenario("endings", "packed")
def revoking(stage):
    dated = stage.send("dated", tasks.echo, 1, countdown=3)
    dated.revoke()
    stage.hear("task_revoked", "dated")
    yield "dated", stage.outcome(dated)

    spared = stage.send("spared", tasks.held, "spared")
    stage.at("spared"), spared.revoke(), celery_app.control.ping(limit=1), stage.open("spared")
    stage.hear("task_postrun", "spared"), stage.settle()
    yield "spared", stage.outcome(spared)

    doomed = stage.send("doomed", tasks.held, "doomed")
    stage.at("doomed"), doomed.revoke(terminate=True)
    stage.hear("task_revoked", "doomed"), stage.hear("task_postrun", "doomed")
    yield "doomed", stage.outcome(doomed)


@scenario("endings")
def revoking_softly(stage):
    sent = tasks.tidies.delay("tidy")
    stage.at("tidy"), sent.revoke(terminate=True, signal="SIGUSR1"), stage.hear("left tidies")
    yield "is a soft limit", bool(stage.notes("tidied"))


@scenario("endings")
def revoking_early(stage):
    celery_app.control.revoke("not sent yet", reply=True, limit=1, timeout=30)
    sent = tasks.echo.apply_async(task_id="not sent yet")
    stage.settle()
    yield "state", stage.outcome(sent)[0]


@scenario("endings")
def unknown(stage):
    sent = celery_app.send_task("nobody has it")
    stage.run("after it", tasks.echo), stage.settle()
    yield "state", sent.state
