"""The storm's load, with bulk items and jobs that have `keep`."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from django.db import transaction

from django_zmsched import batch, enqueue_many
from django_zmsched.models import Job
from tests.app.models import Effect
from tests.app.tasks import note
from tests.chaos.load import Load, Promises, persist
from tests.chaos.tasks import callback

from . import tasks


@dataclass
class BulkPromises(Promises):
    #: The keys of the items that can never succeed.
    doomed: set = field(default_factory=set)
    #: The effects of the jobs with `keep` and no key. They are all that is left of a pruned job.
    unkeyed: set = field(default_factory=set)


class BulkLoad(Load):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.promises, self._items = BulkPromises(), []

    def _round(self, target):
        self._change_an_item()
        self._enqueue_items()
        self._enqueue_unkeyed()
        super()._round(target)

    def _item(self, task, flaw=None):
        return self._prepare(task, {"tenant": self._chance.randrange(2), "flaw": flaw})

    def _enqueue_items(self):
        chance = self._chance
        self._items = [self._item(tasks.bulk) for _ in range(chance.choice([2, 4, 16]))]
        sound = [*self._items, *(self._item(tasks.plain_bulk) for _ in range(4))]
        doomed, task = [], chance.choice([tasks.bulk, tasks.plain_bulk])
        if chance.random() < 0.3:
            sound.append(self._item(task, chance.choice(tasks.PASSING)))
        if chance.random() < 0.1:
            doomed.append(self._item(task, chance.choice(tasks.FATAL)))
        persist(lambda: enqueue_many([*doomed, *sound]))
        if chance.random() < 0.2:
            members = [self._item(tasks.bulk) for _ in range(3)]
            persist(lambda: batch(members, then=callback.prepare()))
            sound += members
        self.promises.accepted.update(each.dedupe_key for each in sound)
        self.promises.doomed.update(each.dedupe_key for each in doomed)

    def _change_an_item(self):
        """Cancel or move one that is in a call, or else one of the last round."""
        if self._chance.random() < 0.5:
            return
        running = Job.objects.filter(state="running", name=tasks.bulk.name, batch_id=None)
        keys = persist(lambda: list(running.values_list("dedupe_key", flat=True)))
        keys = sorted(set(keys) - self.promises.doomed) or [e.dedupe_key for e in self._items]
        if not keys:
            return
        key, due_at = self._chance.choice(keys), datetime.now(UTC) + timedelta(seconds=0.5)
        if self._chance.random() < 0.6:
            if persist(lambda: tasks.bulk.cancel(key)):
                self.promises.cancelled.add(key)
        elif persist(lambda: tasks.bulk.move(key, due_at=due_at)):
            self.promises.moved[key] = due_at.timestamp()

    def _enqueue_unkeyed(self):
        jobs = {}
        for task in (tasks.fleeting, tasks.lasting, *[tasks.fleeting_bulk] * 3):
            self._made += 1
            key = f"{task.name} {self._made}"
            jobs[key] = task.prepare(key)
        receipt = f"sent {self._made}"

        @transaction.atomic
        def enqueue_once():
            """With no key, only a row of our own makes the call safe to repeat."""
            if not Effect.objects.filter(key=receipt).exists():
                note(receipt)
                enqueue_many(jobs.values())

        persist(enqueue_once)
        self.promises.unkeyed.update(jobs)
