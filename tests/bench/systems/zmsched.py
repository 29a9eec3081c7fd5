from django.db import transaction

from django_zmsched import enqueue_many
from tests.bench.project import tasks
from tests.bench.systems.base import MANAGE, System


class Adapter(System):
    worker = [*MANAGE, "runscheduler"]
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
