"""Answers Celery's `inspect` for the replicas, from the tables. Nothing is unpickled."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from django.db.models import Q

from ...declare import registry
from ...exceptions import InvalidPayload
from ...models import Job, Replica
from ...reports.replicas import Cluster
from ...store import db, lines
from ...store.encrypting import ENCRYPTED
from ...store.jobs import lifecycle, operations
from . import current, endings, failures, messages, options, task_states
from .adoption import BUILT_IN, Adoption
from .worker_signals import NODE

#: The worker name in a reply that comes from the database alone, not on behalf of a replica.
TABLES = "zmsched"
#: `inspect().reserved()` lists at most this many waiting jobs, since the queue may be huge.
MOST_RESERVED = 1000


def _tasks(adoption: Adoption) -> Q:
    """Match the app's jobs: those named after its tasks, and any holding a Celery message."""
    registry.project()  # Import all tasks, since a web process may not have them yet.
    names = [*filter(adoption.takes, adoption.app.tasks)]
    has_message = Q(payload_json__contains=f'"{messages.SENT}": {{"headers"')
    # An encrypted message cannot be searched, but its task's id is a key that dedupes nothing.
    has_task_id = Q(dedupe_key__isnull=False, key_scope=None, dedupe_seconds=0)
    natives = registry.project().jobs.keys() - set(names)
    return Q(name__in=names) | has_message | (ENCRYPTED & has_task_id & ~Q(name__in=natives))


def _workers(adoption: Adoption) -> list[Replica]:
    marks, working = {endings.REPORT, *adoption.app.tasks}, Cluster.read().working
    return [each for each in working if marks.intersection(each.serves.get("jobs", ()))]


def _served(replicas: Iterable[Replica]) -> Q:
    """Match the jobs that any of the replicas would claim."""
    which = Q(pk__in=[])
    for serves in (each.serves for each in replicas):
        queues = serves.get("queues")
        which |= Q(name__in=serves["jobs"]) & (Q(queue__in=queues) if queues else Q())
    return which


def _is_active(job: Job) -> bool:
    return job.state == "running" and failures.may_have_begun(job)


class _Node:
    """Answers `inspect` for all replicas on one host, as if they were one Celery worker."""

    def __init__(
        self, adoption: Adoption, name: str, own: Sequence[Replica], earlier: Sequence[Replica]
    ) -> None:
        self._app, self._replicas, self.name = adoption.app, own, name
        jobs = db.rows(Job).filter(_tasks(adoption)).defer("history_json")
        self._claimed = jobs.filter(state="running", replica__in=[each.name for each in own])
        # Waiting jobs belong to no host. So that each is listed only once, it is listed under the
        # first host that has a replica able to run it.
        self._waiting = jobs.filter(_served(own), state="pending").exclude(_served(earlier))

    def ping(self, **ignored: Any) -> Any:
        return {"ok": "pong"}

    def active(self, safe: bool = False, **ignored: Any) -> Any:
        return [self._request(job, safe=safe) for job in self._claimed if _is_active(job)]

    def reserved(self, **ignored: Any) -> Any:
        ahead = [job for job in self._claimed if not _is_active(job)]
        due = self._waiting.filter(next_attempt_at__lte=db.now())
        first = due.order_by(*lines.IN_LINE)[:MOST_RESERVED]
        return [*map(self._request, [*ahead, *first])]

    def scheduled(self, **ignored: Any) -> Any:
        dated = self._waiting.filter(stage="later", next_attempt_at__gt=db.now())
        return [
            # Celery gives its timer's priority here, not the task's, and that is always 6.
            {"eta": job.next_attempt_at.isoformat(), "priority": 6, "request": self._request(job)}
            for job in dated.order_by("next_attempt_at", "id").iterator()
        ]

    def query_task(self, ids: Collection[str] = (), **ignored: Any) -> Any:
        own = self._waiting | self._claimed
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

        served = {name for each in self._replicas for name in each.serves["jobs"]}
        names = sorted(name for name in served if not name.startswith(BUILT_IN))
        return [described(name) for name in names if name in tasks or name not in natives]

    def active_queues(self, **ignored: Any) -> Any:
        app, known = self._app, self._app.amqp.queues
        ours = (name for each in self._replicas for name in each.serves.get("queues") or known)
        names = dict.fromkeys(app.conf.task_default_queue if q == "default" else q for q in ours)
        queues = (known.get(name) or known.new_missing(name) for name in names)
        return [dict(queue.as_dict(recurse=True)) for queue in queues]

    def stats(self, **ignored: Any) -> Any:
        first, serves = self._replicas[0], [each.serves for each in self._replicas]
        slots = sum(each.get("pool_slots", each["slots"]) for each in serves)
        return {
            "pid": int(first.name.split(":")[-2]),
            "uptime": round((db.now() - first.started_at).total_seconds()),
            "pool": {"max-concurrency": slots},
        }

    def _request(self, job: Job, *, safe: bool = False) -> dict[str, Any]:
        try:
            message = messages.of_job(job)
        except (InvalidPayload, TypeError):  # A damaged row must not hide the others.
            message = messages.stand_in(job, {})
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
    by_node: dict[str, list[Replica]] = defaultdict(list)
    for replica in _workers(adoption):
        by_node[NODE.format(host=replica.name.rsplit(":", 2)[0])].append(replica)
    found, earlier = [], list[Replica]()
    for name, own in by_node.items():
        if not only or name in only:
            found.append({name: ANSWERS[command](_Node(adoption, name, own, earlier), **arguments)})
        earlier += own
    return found


@current.outside_event_loop
def purge(adoption: Adoption, queue: str) -> int:
    """Cancel the tasks that wait in a queue, and return how many were cancelled.

    A task that is due in the future is spared if a live replica could run it. A Celery worker would
    already have taken such a task off the broker, where a purge could not reach it.
    """
    which = _tasks(adoption) & Q(state="pending", queue=options.our_queue(adoption.app, queue))
    which &= ~(_served(_workers(adoption)) & Q(next_attempt_at__gt=db.now()))
    return sum(map(len, operations.in_batches(operations.cancel, which)))
