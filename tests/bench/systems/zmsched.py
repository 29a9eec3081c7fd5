from collections.abc import Sequence
from typing import Any

from django.db import transaction

from django_zmsched import enqueue, enqueue_many
from django_zmsched.enqueueing.api import prepare_by_name
from tests.bench.project import tasks
from tests.bench.systems.base import MANAGE, Mixed, System


class Adapter(System):
    worker = [*MANAGE, "runscheduler"]
    table_prefix = "django_zmsched_"
    rows = {
        "waiting": "django_zmsched_job WHERE state = 'pending' AND stage = 'ready'",
        "running": "django_zmsched_job WHERE state = 'running'",
        "done": "django_zmsched_job WHERE state = 'done'",
    }

    def enqueue(self, handler: str, n: int) -> None:
        getattr(tasks, handler).enqueue(n=n)

    def enqueue_many(self, handler: str, jobs: range) -> None:
        job = getattr(tasks, handler).using()
        with transaction.atomic():
            enqueue_many(job.prepare(n=n) for n in jobs)

    def enqueue_mixed(self, jobs: Sequence[Mixed]) -> None:
        def options(job: Mixed) -> dict[str, Any]:
            return {"queue": job.queue, "priority": job.priority}

        if len(jobs) == 1:
            enqueue(f"bench.{jobs[0].handler}", {"n": jobs[0].n}, **options(jobs[0]))
        else:
            enqueue_many(
                prepare_by_name(f"bench.{job.handler}", {"n": job.n}, options(job)) for job in jobs
            )

    def enqueue_flows(self, count: int, inserts: bool) -> None:
        enqueue_many(
            prepare_by_name("bench.flow", {"n": n, "inserts": inserts}, {}) for n in range(count)
        )
