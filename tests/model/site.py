"""One program's real jobs, as an operator sees and changes them."""

import pickle
from collections import Counter
from datetime import timedelta
from pathlib import Path
from tempfile import mkdtemp

from django.db.models import Q

from django_zmsched import batch
from django_zmsched.models import Job
from django_zmsched.store import db, pruning
from django_zmsched.store.jobs import operations
from tests.app.models import Effect

from . import tasks
from .language import Batch, Cancel, Enqueue, Mend, Move, Prune, Replay, Resize, RunNow, Send


class Site:
    def __init__(self, program, parent_folder):
        self.folder = mkdtemp(dir=parent_folder)
        Path(self.folder, "program").write_bytes(pickle.dumps(program))
        #: By id, each job's name in the model: its script, and which of that script's jobs it is.
        self.names = {}
        self._made, self._batches = Counter(), 0
        jobs = Job.objects.filter(correlation_id=self.folder)
        jobs = jobs.exclude(name__in=[tasks.callback.name, tasks.clean_up.name])
        self._jobs = jobs.only("name", "state", "reason", "payload_json", "result_json")

    def rows(self):
        """By name. Ids rise with time, so jobs are numbered as they were made."""
        return {self._name(row): row for row in sorted(self._jobs.all(), key=lambda row: row.pk)}

    def _name(self, row):
        if str(row.pk) not in self.names:
            script = row.payload["name"]
            self._made[script] += 1
            self.names[str(row.pk)] = f"{script}#{self._made[script]}"
        return self.names[str(row.pk)]

    def look(self, rows):
        """How each job stands, and all effects so far, in the form that the model gives."""
        jobs = {
            name: (r.payload["arg"], r.state, r.reason * (r.state == "dead"), tasks.result_of(r))
            for name, r in rows.items()
        }
        notes = Effect.objects.filter(key=self.folder).values_list("detail", flat=True)
        pairs = (each.split(": ") for each in notes)
        return jobs, Counter((self.names.get(who, who), what) for who, what in pairs)

    def act(self, action, rows):
        """Returns what the product answers."""
        match action:
            case Mend():
                return Path(self.folder, f"mended {action.script}").touch()
            case Prune():
                list(pruning.prune())
                return None
            case Resize(running=None):
                tasks.SHARED.unset(self.folder)
                return None
            case Resize():
                return tasks.SHARED.set(self.folder, running=action.running)
            case Batch():
                return self._batch(action).total
            case Enqueue():
                options = {"replace": action.replace or None, "delay": action.delay or None}
                handler, arguments = tasks.prepare(
                    self.folder, action.script, action.arg, **options
                )
                return handler.enqueue(*arguments).created
        row = rows.get(f"{action.script}#{self._made[action.script]}")
        return row and _act_on(row, action)

    def _batch(self, action):
        number, self._batches = self._batches, self._batches + 1
        callback = tasks.callback.using(correlation_id=self.folder)
        return batch(
            [tasks.prepared(self.folder, name, action.arg) for name in action.scripts],
            then=callback.prepare(self.folder, number, "then"),
            on_failure=callback.prepare(self.folder, number, "on_failure"),
        )


def _act_on(row, action):
    match action:
        case Send(twice=True):
            row.send(action.name, action.value, dedupe_key=str(action.value))
            return row.send(action.name, action.value, dedupe_key=str(action.value))
        case Send():
            return row.send(action.name, action.value)
        case Cancel():
            return row.cancel()
        case Replay():
            return row.replay()
        case Move():
            return bool(operations.move(Q(pk=row.pk), db.now() + timedelta(seconds=action.seconds)))
        case RunNow():
            operations.hurry(Q(pk=row.pk))
    return None


def differences(expected, found):
    """Between two looks, a line for each."""
    for wanted, got in zip(expected, found, strict=True):
        for key in sorted(wanted.keys() | got.keys()):
            if wanted.get(key) != got.get(key):
                yield f"{key}: the model has {wanted.get(key)}, and the product {got.get(key)}"
