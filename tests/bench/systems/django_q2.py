from django_q.brokers import get_broker
from django_q.tasks import async_task

from tests.bench.project import handlers
from tests.bench.systems.base import MANAGE, System


class Adapter(System):
    worker = [*MANAGE, "qcluster"]
    # A message stays in the broker's table until its result has been saved.
    rows = {
        "waiting": "django_q_ormq",
        "running": "django_q_ormq",
        "done": "django_q_task WHERE success",
    }

    def __init__(self) -> None:
        self._broker = get_broker()

    def enqueue(self, handler: str, n: int) -> None:
        async_task(f"{handlers.__name__}.{handler}", n, broker=self._broker)
