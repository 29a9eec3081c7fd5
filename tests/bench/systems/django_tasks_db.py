from django.tasks import task

from tests.bench.project import handlers
from tests.bench.systems.base import MANAGE, System

TABLE = "django_tasks_database_dbtaskresult"


@task
def noop(n: int) -> None:
    handlers.noop(n)


@task
async def async_noop(n: int) -> None:
    await handlers.async_noop(n)


@task
def insert(n: int) -> None:
    handlers.insert(n)


TASKS = {"noop": noop, "async_noop": async_noop, "insert": insert}


class Adapter(System):
    worker = [*MANAGE, "db_worker", "--no-startup-delay", "--verbosity=0"]
    rows = {
        "waiting": f"{TABLE} WHERE status = 'READY'",
        "running": f"{TABLE} WHERE status = 'RUNNING'",
        "done": f"{TABLE} WHERE status = 'SUCCESSFUL'",
    }

    def enqueue(self, handler: str, n: int) -> None:
        TASKS[handler].enqueue(n)
