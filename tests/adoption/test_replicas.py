"""Time limits, crashes and slots, with real processes."""

import pytest
from celery.exceptions import TimeLimitExceeded, WorkerLostError

from django_zmsched import enqueue
from django_zmsched.models import Job
from tests.app.models import Effect
from tests.support.waiting import until
from tests.system.test_replicas import marks

ADOPTED = {"MODULES": ["tasks", "adopted"]}


def test_time_limits(app, fleet):
    fleet.start(zmsched=ADOPTED)
    gentle = app.send_task("gentle")
    stubborn = app.send_task("stubborn", time_limit=0.5, link_error=app.signature("errback"))
    assert gentle.get(60) is True
    with pytest.raises(TimeLimitExceeded):
        stubborn.get(60)
    until(Effect.objects.exists)
    assert [each.key for each in Effect.objects.all()] == ["TimeLimitExceeded"]


def test_only_a_task_with_acks_late_runs_again_after_a_crash(app, fleet):
    first = fleet.start(zmsched=ADOPTED, CELERY_WORKER_CONCURRENCY=2)
    early, late = app.send_task("early"), app.send_task("late")
    until(lambda: early.state == late.state == "WORKING")
    first.kill()
    fleet.start(zmsched=ADOPTED)
    assert late.get(60) == "redelivered"
    with pytest.raises(WorkerLostError):
        early.get(60)
    assert Job.objects.get(name="early").reason == "crashed"


@pytest.mark.parametrize(
    ("flags", "queues", "tasks", "jobs"),
    [
        ([], {}, 1, 2),
        (["--concurrency=6"], {}, 3, 3),
        ([], {"default": {"concurrency": 2}}, None, None),
    ],
    ids=["apart", "flag", "capped"],
)
@pytest.mark.slow
def test_tasks_and_other_jobs_each_keep_to_their_own_slots(
    app, fleet, tmp_path, flags, queues, tasks, jobs
):
    (ours := tmp_path / "jobs").mkdir(), (theirs := tmp_path / "tasks").mkdir()
    for _ in range(3):
        app.send_task("held", [str(theirs)]), enqueue("gated", {"folder": str(ours)})
    zmsched = {**ADOPTED, "CONCURRENCY": 2, "QUEUES": queues}
    fleet.start(*flags, zmsched=zmsched, CELERY_WORKER_CONCURRENCY=1)

    def started():
        return len(marks(theirs, "started")), len(marks(ours, "started"))

    until(lambda: started() == (tasks, jobs) if tasks else sum(started()) == 2, explain=started)
    assert Job.objects.filter(state="running").count() == sum(started())
    (ours / "go").touch(), (theirs / "go").touch()
    until(lambda: Job.objects.filter(state="done").count() == 6)


@pytest.mark.parametrize("name", ["held", "held late"])
@pytest.mark.slow
def test_a_task_that_is_revoked_while_its_child_starts_never_runs(app, fleet, tmp_path, name):
    (tmp_path / "hold").touch(), (tmp_path / "go").touch()
    env = {"SLOW_FOLDER": str(tmp_path), "SLOW_SECONDS": "0"}
    app.task(name=name, acks_late=name == "held late", shared=False)(marks)
    sent = app.send_task(name, [str(tmp_path)])
    fleet.start(zmsched={"MODULES": ["adopted", "slow_start"]}, env=env)
    until(lambda: marks(tmp_path, "loading"))
    sent.revoke(), (tmp_path / "hold").unlink()
    assert str(sent.get(60, propagate=False)) == "revoked" and not marks(tmp_path, "started")


@pytest.mark.once
@pytest.mark.slow
def test_a_task_that_always_kills_its_process_is_requeued_only_so_often(app, fleet):
    sent = app.send_task("fatal")
    fleet.start(zmsched=ADOPTED)
    until(lambda: Job.objects.get(name="fatal").setbacks)
    Job.objects.filter(name="fatal").update(setbacks=10)
    with pytest.raises(WorkerLostError, match="SIGKILL"):
        sent.get(120)


@pytest.mark.parametrize("serializer", ["json", "pickle"])
@pytest.mark.slow
def test_a_time_limit_is_reported_before_the_next_task_takes_the_slot(app, fleet, serializer):
    app.send_task(
        "sleeps", time_limit=0.2, link_error=app.signature("errback"), serializer=serializer
    )
    app.send_task("sleeps")
    settings = {"CELERY_WORKER_CONCURRENCY": 1, "CELERY_ACCEPT_CONTENT": ["json", "pickle"]}
    fleet.start(zmsched=ADOPTED, **settings)
    assert until(Effect.objects.first).key == "TimeLimitExceeded"
