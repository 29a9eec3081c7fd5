"""What each replica would say as a Celery worker, read from the tables. Nothing is unpickled."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from django.db.models import Q

from ...declare import registry
from ...exceptions import InvalidPayload
from ...models import Job, Replica
from ...store import db, task_states
from ...store.jobs import lifecycle, operations
from . import current, endings, failures, messages, options
from .adoption import BUILT_IN, Adoption

#: Stands for the node in a reply that no replica had a part in.
TABLES = "zmsched"
#: A worker reserves only the head of its queues, too.
MOST_RESERVED = 1000


def _tasks(adoption: Adoption) -> Q:
    """Match the app's jobs: a schedule's by name, and any that holds a message."""
    registry.project()  # A web process has not imported the tasks that it never sends.
    names = [*filter(adoption.takes, adoption.app.tasks)]
    return Q(name__in=names) | Q(payload_json__contains=f'"{messages.SENT}": {{"headers"')


def _workers(adoption: Adoption) -> list[Replica]:
    alive = db.rows(Replica).filter(expires_at__gt=db.now()).order_by("id")
    marks = {endings.REPORT, *adoption.app.tasks}
    return [
        each
        for each in alive
        if "fleet" not in each.serves and marks.intersection(each.serves.get("jobs", ()))
    ]


def _served(replica: Replica) -> Q:
    queues = replica.serves.get("queues")
    return Q(name__in=replica.serves["jobs"]) & (Q(queue__in=queues) if queues else Q())


def _is_active(job: Job) -> bool:
    return job.state == "running" and failures.may_have_begun(job)


class _Node:
    def __init__(self, adoption: Adoption, replica: Replica, earlier: Sequence[Replica]) -> None:
        self._app, self._replica, self.name = adoption.app, replica, f"zmsched@{replica.name}"
        self._jobs = db.rows(Job).filter(_tasks(adoption)).defer("history_json")
        # No replica holds a waiting job. It is listed once, by the oldest that could run it.
        self._waiting = self._jobs.filter(_served(replica), state="pending")
        for other in earlier:
            self._waiting = self._waiting.exclude(_served(other))

    def ping(self, **ignored: Any) -> Any:
        return {"ok": "pong"}

    def active(self, safe: bool = False, **ignored: Any) -> Any:
        return [self._request(job, safe=safe) for job in self._claimed() if _is_active(job)]

    def reserved(self, **ignored: Any) -> Any:
        ahead = [job for job in self._claimed() if not _is_active(job)]
        due = self._waiting.filter(next_attempt_at__lte=db.now())
        first = due.order_by("-priority", "next_attempt_at", "id")[:MOST_RESERVED]
        return [*map(self._request, [*ahead, *first])]

    def scheduled(self, **ignored: Any) -> Any:
        dated = self._waiting.filter(stage="later", next_attempt_at__gt=db.now())
        return [
            # Celery gives the priority of its timer's entry here, which is always this one.
            {"eta": job.next_attempt_at.isoformat(), "priority": 6, "request": self._request(job)}
            for job in dated.order_by("next_attempt_at", "id").iterator()
        ]

    def query_task(self, ids: Collection[str] = (), **ignored: Any) -> Any:
        own = self._waiting | self._jobs.filter(state="running", replica=self._replica.name)
        return {
            id: ["active" if _is_active(job) else "reserved", self._request(job)]
            for id in ids
            for job in own.filter(task_states.jobs_of(id))
        }

    def registered(self, taskinfoitems: Sequence[str] = (), **ignored: Any) -> Any:
        tasks, natives = self._app.tasks, registry.project().jobs

        def described(name: str) -> str:
            items = taskinfoitems or ("exchange", "routing_key", "rate_limit")
            said = {each: getattr(tasks.get(name), each, None) for each in items if each[:1] != "_"}
            facts = " ".join(f"{each}={value}" for each, value in said.items() if value is not None)
            return f"{name} [{facts}]" if facts else name

        names = (each for each in self._replica.serves["jobs"] if not each.startswith(BUILT_IN))
        return [described(name) for name in names if name in tasks or name not in natives]

    def active_queues(self, **ignored: Any) -> Any:
        app, known = self._app, self._app.amqp.queues
        ours = self._replica.serves.get("queues")
        default = app.conf.task_default_queue
        names = [default if each == "default" else each for each in ours] if ours else list(known)
        queues = (known.get(name) or known.new_missing(name) for name in names)
        return [dict(queue.as_dict(recurse=True)) for queue in queues]

    def stats(self, **ignored: Any) -> Any:
        replica = self._replica
        return {
            "pid": int(replica.name.split(":")[-2]),
            "uptime": round((db.now() - replica.started_at).total_seconds()),
            "pool": {"max-concurrency": replica.serves.get("pool_slots", replica.serves["slots"])},
        }

    def _claimed(self) -> list[Job]:
        return list(self._jobs.filter(state="running", replica=self._replica.name).order_by("id"))

    def _request(self, job: Job, *, safe: bool = False) -> dict[str, Any]:
        try:
            message = messages.of_job(job.name, job.id, messages.decode(job.payload_json))
        except (InvalidPayload, TypeError):  # A damaged row must not hide the others.
            message = messages.of_job(job.name, job.id, {})
        headers, as_text, begun = message.headers, safe or message.body, _is_active(job)
        return {
            "id": message.id,
            "name": headers.get("shadow") or job.name,
            "args": headers.get("argsrepr", "") if as_text else message.args,
            "kwargs": headers.get("kwargsrepr", "") if as_text else message.kwargs,
            "type": job.name,
            "hostname": self.name,
            "time_start": job.started_at.timestamp() if begun and job.started_at else None,
            "acknowledged": job.crashes >= lifecycle.MAY_HAVE_RUN,
            "delivery_info": message.request(self.name)["delivery_info"],
            "worker_pid": None,
        }


ANSWERS: Mapping[str, Callable[..., Any]] = {
    name: answer for name, answer in vars(_Node).items() if not name.startswith("_")
}


@current.outside_event_loop
def replies(
    adoption: Adoption, command: str, arguments: Mapping[str, Any], only: Collection[str] | None
) -> list[dict[str, Any]]:
    workers = _workers(adoption)
    nodes = (_Node(adoption, each, workers[:place]) for place, each in enumerate(workers))
    asked = [node for node in nodes if not only or node.name in only]
    return [{node.name: ANSWERS[command](node, **arguments)} for node in asked]


@current.outside_event_loop
def purge(adoption: Adoption, queue: str) -> int:
    """Cancel the tasks that wait in a queue. As on a broker, a live worker keeps the dated ones."""
    which = _tasks(adoption) & Q(state="pending", queue=options.our_queue(adoption.app, queue))
    for replica in _workers(adoption):
        which &= ~(_served(replica) & Q(next_attempt_at__gt=db.now()))
    return sum(operations.in_batches(operations.cancel, which))
