import statistics
import time
from collections.abc import Iterator
from datetime import timedelta

from django.contrib import admin
from django.contrib.auth.models import User
from django.test import Client
from django.urls import reverse

from django_zmsched.models import Job, NameSample, Sample
from django_zmsched.reports.jobs import STATES
from django_zmsched.store import db
from django_zmsched.store.samples import SLOTS
from tests.bench.systems.base import System

APP = "django_zmsched"


def open_pages(system: System, times: int) -> dict[str, float]:
    """The median milliseconds that each page takes."""
    _sample_a_day(replicas=10)
    client = Client()
    client.force_login(User.objects.create_superuser("operator"))
    return {
        label: statistics.median(_open(client, url) for _ in range(times))
        for label, url in _pages()
    }


def _sample_a_day(replicas: int) -> None:
    now = db.now().replace(second=0, microsecond=0)
    lags = {"0.005": 700, "0.01": 200, "0.025": 60, "0.1": 30, "1": 10}
    Sample.objects.bulk_create(
        Sample(minute=now - timedelta(minutes=ago), replica=f"bench:{n}", done=1000, lags=lags)
        for ago in range(24 * 60)
        for n in range(replicas)
    )
    NameSample.objects.bulk_create(
        (
            NameSample(seconds=seconds, start=now - timedelta(0, ago), name=f"n{n}", run_times=lags)
            for period, seconds in SLOTS.items()
            for ago in range(0, int(period.total_seconds()), seconds)
            for n in range(200)
        ),
        ignore_conflicts=True,
    )


def _pages() -> Iterator[tuple[str, str]]:
    overview = reverse("admin:app_list", args=[APP])
    yield "overview", overview
    yield "overview of a day", f"{overview}?period=day"
    for model in admin.site._registry:
        if model._meta.app_label == APP:
            changelist = reverse(f"admin:{APP}_{model._meta.model_name}_changelist")
            yield f"list of {model._meta.verbose_name_plural}", changelist
    jobs = reverse(f"admin:{APP}_job_changelist")
    job = Job.objects.filter(state="dead").earliest("id")
    for state in STATES:
        yield f"{state} jobs", f"{jobs}?state={state}"
    yield "page 20 of done jobs", f"{jobs}?state=done&p=20"
    yield "dead jobs by error", reverse(f"admin:{APP}_job_dead")
    yield "job names", reverse(f"admin:{APP}_job_names")
    yield "jobs by part of a name", f"{jobs}?name=GIVE"
    yield "jobs of a rare name", f"{jobs}?name={job.name}"
    yield "jobs of an empty queue", f"{jobs}?queue=no-such-queue"
    yield "pending jobs of an empty queue", f"{jobs}?state=pending&queue=no-such-queue"
    yield "search for an id", f"{jobs}?q={job.pk}"
    yield "search for a name", f"{jobs}?q={job.name}"
    yield "search with no match", f"{jobs}?q=no-such-job"
    yield "one job", reverse(f"admin:{APP}_job_change", args=[job.pk])


def _open(client: Client, url: str) -> float:
    began = time.monotonic()
    response = client.get(url, follow=True)
    elapsed = time.monotonic() - began
    # The admin answers a filter it does not know, or a lack of rights, by redirecting to a page
    # that would be timed in place of this one.
    diverted = any("e=1" in to or "/login/" in to for to, _ in response.redirect_chain)
    if response.status_code != 200 or diverted:
        raise RuntimeError(f"{url} gave {response.status_code} after {response.redirect_chain}.")
    return elapsed * 1000
