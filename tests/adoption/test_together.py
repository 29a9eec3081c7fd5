"""Adopted tasks, with the rest of what a project may have turned on."""

from contextlib import contextmanager
from datetime import UTC, datetime

import pytest
from celery import chord, signals
from django.contrib.auth.models import Permission
from django.test import TestCase
from kombu import Exchange, Queue

from django_zmsched import DatabaseLeaseStore, Scheduler
from django_zmsched.contrib.celery import adopt
from django_zmsched.models import Job, Schedule
from django_zmsched.testing import drain, enqueued

pytestmark = pytest.mark.django_db
SECRET = "hunter2"
places = ["outside"]


class Placed:
    """As a middleware for tenants."""

    def on_enqueue(self, prepared):
        prepared.metadata.setdefault("place", places[-1])

    def around(self, ctx):
        return within(ctx.metadata["place"])


@contextmanager
def within(place):
    places.append(place)
    try:
        yield
    finally:
        places.pop()


def test_all_that_follows_from_a_task_runs_in_its_surroundings(add, task, settings, hear):
    settings.ZMSCHED, seen = {"MIDDLEWARE": [f"{__name__}.Placed"]}, []

    @task(bind=True)
    def looks(self, *args):
        seen.append(places[-1])
        if not self.request.retries:
            raise self.retry(countdown=0)

    hear(signals.task_revoked, lambda **said: seen.append(places[-1]))
    with within("acme"):
        chord([looks.s()], looks.s()).delay()
        doomed = add.delay(1, 1)
    with TestCase.captureOnCommitCallbacks(execute=True):
        doomed.revoke()
    drain()
    assert seen == ["acme"] * 5


def test_routes_hold_for_a_retry_and_a_chords_body(add, task, settings):
    settings.ZMSCHED = {"ROUTES": {"it": "ours"}}
    again = task(bind=True)(lambda self, _: self.request.retries or self.retry(countdown=0))
    result = chord([add.s(1, 1)], again.s()).delay()
    drain()
    assert (result.get(1), Job.objects.get(name="it").queue) == (1, "ours")


@pytest.mark.parametrize(
    ("route", "queue"),
    [
        ({"exchange": "media", "routing_key": "video"}, "videos"),
        ({"exchange": "feeds", "routing_key": "feed.rss.import"}, "feeds"),
        ({"queue": "feeds", "routing_key": "mail.out"}, "mail"),
        ({"exchange": "feeds", "routing_key": "mail.out.late"}, "default"),
        ({"routing_key": "video"}, "default"),
    ],
)
def test_an_exchange_and_a_key_choose_the_queue(app, add, route, queue):
    app.conf.task_queues = [
        Queue("videos", Exchange("media"), "video"),
        Queue("feeds", Exchange("feeds", "topic"), "feed.#"),
        Queue("mail", Exchange("feeds", "topic"), "mail.*"),
    ]
    app.conf.task_routes = {"add": route}
    add.delay(1, 1)
    assert [job.queue for job in enqueued()] == [queue]


def test_eager_jobs_keep_a_failure_in_the_result_and_run_a_chain(add, task, settings):
    settings.ZMSCHED = {"EAGER": True}
    replaced = task(bind=True)(lambda self, n: self.replace(add.s(n, 1) | add.s(1)))
    assert (add.s(1, 1) | replaced.s() | add.s(10)).delay().get() == 14
    assert type(add.delay(1, None).result) is TypeError


def test_a_receiver_of_task_received_gets_celerys_request(task, hear):
    def mark(request, **said):
        request.request_dict["mark"] = [request.name, request.args]

    hear(signals.task_received, mark)
    looks = task(bind=True)(lambda self, n: [self.request.mark, self.request.properties["app_id"]])
    result = looks.apply_async([1], app_id="shop")
    drain()
    assert result.get(1) == [["it", [1]], "shop"]


@pytest.mark.parametrize("when", [{"countdown": 60}, {"eta": datetime(2099, 1, 1, tzinfo=UTC)}])
def test_with_quorum_queues_a_date_and_a_retry_keep_their_queue(app, task, clock, when):
    """Celery sends these through RabbitMQ's delay exchanges. Nothing connects to that broker."""
    topic, quorum = Exchange("tasks", "topic"), {"x-queue-type": "quorum"}
    app.conf.broker_url = "amqp://broker.invalid"
    app.conf.task_queues = [
        Queue(name, topic, f"{name}.#", queue_arguments=quorum) for name in ("celery", "mail")
    ]
    app.conf.task_routes = {"it": {"queue": "mail"}}
    again = task(bind=True)(lambda self: self.retry(**when))
    again.apply_async(**when), again.delay(), drain()
    assert [(job.queue, job.attempts) for job in enqueued()] == [("mail", 0), ("mail", 1)]


def test_remote_control_says_that_it_misses_adopted_tasks(app, add, caplog):
    app.conf.broker_url = "memory://"
    adopt(app, tasks=["add"])
    app.control.rate_limit("add", "1/s")
    assert "does not reach adopted tasks" in caplog.text


def test_the_admin_keeps_arguments_behind_their_permission(
    app, task, clock, client, django_user_model
):
    @task(bind=True)
    def leaks(self, word, ending):
        self.update_state(state="PROGRESS", meta={"word": word})
        if ending == "retry":
            raise self.retry(exc=OSError(word), countdown=999)
        return {"returns": word}[ending if ending == "returns" else word]

    app.add_periodic_task(60, leaks.s(SECRET, "returns"))
    scheduler = Scheduler(leases=DatabaseLeaseStore())
    scheduler.tick(), clock.advance(60), scheduler.tick()
    for ending in ("retry", "raises", "returns"):
        leaks.apply_async((SECRET, ending), shadow=SECRET)
    drain()
    rows = [*Job.objects.all(), Schedule.objects.get()]
    details = [f"{row._meta.model_name}/{row.pk}/change/" for row in rows]
    user = django_user_model.objects.create_user("staff", is_staff=True)
    client.force_login(user)

    def showing(*codenames):
        user.user_permissions.add(*Permission.objects.filter(codename__in=codenames))
        pages = ["", "job/", "job/dead/", "job/names/", "schedule/", "run/", *details]
        responses = {page: client.get(f"/admin/django_zmsched/{page}") for page in pages}
        assert {each.status_code for each in responses.values()} == {200}
        return {page for page, each in responses.items() if SECRET in each.text}

    assert showing("view_job", "view_schedule", "view_run") == set()
    assert showing("view_job_data") >= set(details[:4])
