from django.db import transaction

from tests.bench.systems import zmsched
from tests.bench.systems.base import System
from tests.bench.trials import common


class _Adopted(zmsched.Adapter):
    def enqueue_many(self, handler: str, jobs: range) -> None:
        from tests.bench.project.adopted import app

        with transaction.atomic():
            for n in jobs:
                app.tasks[handler].delay(n)


def drain(system: System, handler: str, count: int) -> float:
    return common.drain(_Adopted(), handler, count)
