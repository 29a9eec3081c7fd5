"""Jobs that were lost in two crashes run alone, and take turns with the others."""

import threading
import time

import pytest
from django.db import transaction

from django_zmsched import Worker, enqueue_many, job
from django_zmsched.models import Job
from tests.app.tasks import record
from tests.support import parts
from tests.support.waiting import until

LEASE = 1


@pytest.fixture(autouse=True)
def _quick(settings):
    settings.ZMSCHED = {"POLL_INTERVAL": 0.1}


@pytest.fixture
def trail():
    return []


@pytest.fixture
def ordinary(trail):
    @job(name="ordinary")
    def ordinary():
        trail.append("ordinary")
        time.sleep(0.05)
        trail.append("end")

    return ordinary


@pytest.fixture
def among_suspects(running, trail, ordinary):
    """A worker that will claim all the suspects at once. Each enqueues an ordinary job."""

    def prepare(count, seconds, lease=LEASE, build=Worker, **options):
        @job(name="suspect", priority=1)
        def suspect():
            trail.append("suspect")
            ordinary.enqueue()
            time.sleep(seconds)
            trail.append("end")

        enqueue_many(suspect.prepare() for _ in range(count))
        Job.objects.filter(name="suspect").update(crashes=2)
        return running(build([suspect, ordinary], concurrency=count, lease=lease, **options))

    return prepare


def done(name):
    return Job.objects.filter(name=name, state="done").count()


def test_other_jobs_have_a_turn_between_slow_suspects(among_suspects, trail, caplog):
    among_suspects(3, LEASE + 0.1).start()
    until(lambda: done("ordinary") == 3)
    assert trail == ["suspect", "end", "ordinary", "end"] * 3
    assert caplog.text.count("was lost in two crashes") == 3


def test_quick_suspects_run_in_a_row(among_suspects, trail):
    among_suspects(3, 0, lease=60).start()
    until(lambda: done("ordinary") == 3)
    assert trail[:6] == ["suspect", "end"] * 3


def test_a_backlog_does_not_keep_the_next_suspect_waiting(among_suspects, ordinary, trail):
    enqueue_many(ordinary.prepare() for _ in range(2000))
    among_suspects(2, LEASE + 0.1).start()
    until(lambda: done("suspect") == 2)
    assert 0 < done("ordinary") < 2000
    assert [trail[n + 1] for n, each in enumerate(trail) if each == "suspect"] == ["end", "end"]


def test_a_suspect_that_waits_counts_towards_max_jobs(among_suspects, trail):
    among_suspects(2, LEASE + 0.1, build=parts.worker, max_jobs=2).start()
    until(lambda: done("suspect") == 2)
    assert trail == ["suspect", "end"] * 2


def test_a_suspect_does_not_keep_the_slots_empty_behind_a_long_job(running):
    started, release = threading.Event(), threading.Event()
    hold = job(lambda: started.set() or release.wait(30))
    hold.enqueue()
    running(Worker([hold, record], lease=LEASE)).start()
    assert started.wait(30)
    with transaction.atomic():
        suspect = record.enqueue("suspect")
        Job.objects.filter(pk=suspect.pk).update(crashes=2)
    until(Job.objects.filter(pk=suspect.pk, state="running").exists)
    record.enqueue("healthy").wait(30)
    release.set()
    assert [each["event"] for each in suspect.wait(30).history][-2:] == [
        "handed-back",
        "running-alone",
    ]
