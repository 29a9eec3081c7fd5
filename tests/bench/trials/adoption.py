from django.db import transaction

from tests.bench.systems.base import System
from tests.bench.trials import common


def adopted(system: System, handler: str, count: int) -> tuple[float, float]:
    from tests.bench.project.adopted import app

    class Adopted(type(system)):
        def enqueue_many(self, handler: str, jobs: range) -> None:
            with transaction.atomic():
                for n in jobs:
                    app.tasks[handler].delay(n)

    return common.drain_and_weigh(Adopted(), handler, count)


def on_celery(system: System, count: int) -> tuple[float, float]:
    return common.drain_and_weigh(system, "noop", count)
