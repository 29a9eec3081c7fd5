"""Puts stored texts under the first key: those under another, and an encrypted job's plain ones.

Each page of rows is a short transaction, and a text under the first key is left alone. So this can
run beside replicas, and a run that was stopped is simply started again.
"""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Q, Value
from django.db.models.functions import Coalesce, Length

from .. import conf, encryption
from ..declare import followers, jobspec
from ..models import Batch, InboxItem, Job, Schedule, Step, TaskState
from ..models.jobs import ERROR_TEXTS
from . import db, encrypting, requests, wakeups
from .jobs import cleanups, missing_keys

Renew = Callable[[str], str]
#: Applies `Renew` to each secret in a column's text. It also gets the row.
Shape = Callable[[str, Renew, Any], str]

_PAGE = 500


@dataclass
class Report:
    rewritten: int = 0
    #: The rows that were running or locked for as long as we waited.
    busy: int = 0
    #: For each key that this process lacks, how many rows have a text under it.
    lacking: Counter[str] = field(default_factory=Counter)
    #: The rows with a text that has been tampered with.
    damaged: list[str] = field(default_factory=list)


def _whole(text: str, renew: Renew, row: Any) -> str:
    return renew(text)


def _history(text: str, renew: Renew, row: Any) -> str:
    events = json.loads(text)
    renewed = [
        each | {key: renew(each[key]) for key in ERROR_TEXTS if each.get(key)} for each in events
    ]
    return text if renewed == events else json.dumps(renewed)


def _follower(text: str, renew: Renew, row: Any) -> str:
    if encrypting.is_wanted(json.loads(text)["name"]):
        text = followers.encrypted(text)
    return followers.encrypted(text, renew)


def _step_result(text: str, renew: Renew, step: Step) -> str:
    return (_follower if step.kind == cleanups.KIND else _whole)(text, renew, step)


def _encrypted_jobs(ids: Iterable[UUID | None]) -> set[UUID]:
    """Return those of these jobs that are to be encrypted, for their own sake or an ancestor's."""
    # This maps each job to itself, then to its parent, and so on upwards.
    ancestors, found, seen = {id: id for id in ids if id}, set(), set[tuple[UUID, UUID]]()
    while ancestors:
        secret, parents = set(), dict[Any, UUID]()
        for some in db.slices([*{*ancestors.values()}]):
            jobs = db.rows(Job).filter(pk__in=some)
            secret |= {id for id, _, is_secret in encrypting.secrecy(jobs) if is_secret}
            links = db.rows(InboxItem).filter(child_id__in=some, owned=True)
            parents |= links.values_list("child_id", "job_id")
        found |= {id for id, its in ancestors.items() if its in secret}
        seen |= ancestors.items()
        above = ((id, parents[its]) for id, its in ancestors.items() if its in parents)
        ancestors = {id: its for id, its in above if id not in found and (id, its) not in seen}
    return found


def _by_job(*columns: str) -> Callable[[Sequence[Any]], Iterable[bool]]:
    def wanted(rows: Sequence[Any]) -> Iterable[bool]:
        owners = [{getattr(row, each) for each in columns} for row in rows]
        secret = _encrypted_jobs(set().union(*owners))
        return [not secret.isdisjoint(each) for each in owners]

    return wanted


def _has_secret_payload(row: Schedule) -> bool:
    return row.payload_json != encrypting.NO_PAYLOAD and encrypting.is_wanted(row.job_name)


def _in_inbox(rows: Sequence[InboxItem]) -> Iterable[bool]:
    # PostgreSQL's statement that delivers a child's ending would miss a link that we rewrite.
    wanted = _by_job("job_id", "child_id")(rows)
    return [each and row.state != "awaited" for row, each in zip(rows, wanted, strict=True)]


class _Table(NamedTuple):
    model: Any
    columns: Mapping[str, Shape]
    #: Says for each row whether its plain texts are to be encrypted.
    wanted: Callable[[Sequence[Any]], Iterable[bool]]
    #: The rows that must not be written now.
    busy: Q = Q(pk__in=[])


_OF_A_JOB = ("payload_json", "metadata_json", "result_json", "detail_json", "error_text", "error")
_JOBS = _Table(
    Job,
    dict.fromkeys(_OF_A_JOB, _whole) | {"history_json": _history},
    _by_job("pk"),
    # Under REPEATABLE READ, a write to a running job's row would make its `mark_done()` fail.
    busy=Q(state="running"),
)
_CLEAN_UPS = _JOBS._replace(wanted=lambda rows: [True] * len(rows))
#: Replicas copy encrypted texts from one table to another. Each table stands before those that get
#: its texts, so that no old text can be copied to where we have already been.
_TABLES = (
    _Table(Schedule, {"payload_json": _whole}, lambda rows: map(_has_secret_payload, rows)),
    _Table(
        Batch,
        {"then_json": _follower, "on_failure_json": _follower},
        lambda rows: [False] * len(rows),
    ),
    _Table(Step, {"result_json": _step_result, "error_text": _whole}, _by_job("job_id")),
    _JOBS,
    _Table(InboxItem, {"value_json": _whole, "error_text": _whole}, _in_inbox),
    _Table(
        TaskState, {"text": _whole}, lambda rows: [jobspec.is_encrypted_by_default()] * len(rows)
    ),
)


def count() -> int:
    return sum(db.rows(table.model).count() for table in _TABLES)


def rekey(report: Report) -> Iterator[int]:
    """Go through every table, filling in `report`. Yields how many rows each page had."""
    for table in _TABLES:
        left: list[tuple[_Table, Any]] = []
        for page in _pages(table):
            left += [(table, pk) for pk in _rewrite(table, page, report)]
            for some in db.slices(_enqueued_clean_ups(page) if table.model is Step else [], 50):
                left += [(_CLEAN_UPS, pk) for pk in _rewrite(_CLEAN_UPS, some, report)]
            yield len(page)
        deadline, again = time.monotonic() + conf.settings().lease, Report()
        while left and time.monotonic() < deadline:
            time.sleep(0.1)
            left = [(its, pk) for its, pk in left if _rewrite(its, [pk], again)]
        report.rewritten += again.rewritten
        report.busy += len(left)
    # These jobs waited for a key that they no longer need, and that replicas may lack.
    while missing_keys.wake(Q(), db.BATCH):
        pass


def _enqueued_clean_ups(step_ids: Sequence[int]) -> list[UUID]:
    """Return the jobs that these steps have enqueued for encrypted workflows. No link has them."""
    steps = db.rows(Step).filter(pk__in=step_ids, kind=cleanups.KIND).exclude(until=None)
    workflows = _encrypted_jobs(steps.values_list("job_id", flat=True))
    return [each.job_id for each in cleanups.of([*workflows]) if each.job_id]


def _pages(table: _Table) -> Iterator[list[Any]]:
    size = sum((Coalesce(Length(each), 0) for each in table.columns), start=Value(0))
    rows = rest = db.rows(table.model).order_by("pk").values_list("pk", size)
    while page := db.up_to_bytes(rest[:_PAGE]):
        yield page
        rest = rows.filter(pk__gt=page[-1])


def _rewrite(table: _Table, pks: Sequence[Any], report: Report) -> list[Any]:
    """Rewrite those of these rows that need it, and return the keys of those that were busy."""
    rows = db.rows(table.model)
    outdated = {row.pk for row in _renewed(table, [*rows.filter(pk__in=pks)], report)}

    @db.transactional
    def write() -> tuple[list[Any], int]:
        # The rows are read again under the lock, since a replica may have changed them.
        locked = [*db.lock_available(rows.filter(pk__in=outdated).exclude(table.busy))]
        db.update_each(changed := _renewed(table, locked, Report()), [*table.columns])
        if table.model is Job:  # Replicas have passed over these jobs while they were locked.
            requests.admission((job.limit_key for job in locked if not job.finished), db.now())
            wakeups.announce()
        return locked, len(changed)

    locked, changed = write() if outdated else ([], 0)
    report.rewritten += changed
    return [*outdated - {row.pk for row in locked}]


def _renewed(table: _Table, rows: Sequence[Any], report: Report) -> list[Any]:
    """Renew the rows' texts in memory, and return the rows that have changed."""
    changed = []
    for row, is_wanted in zip(rows, table.wanted(rows), strict=True):
        errors: list[Exception] = []
        before, renew = dict(vars(row)), partial(_renew, is_wanted=is_wanted, errors=errors)
        for column, shape in table.columns.items():
            try:
                setattr(row, column, before[column] and shape(before[column], renew, row))
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                errors.append(error)
        if vars(row) != before:
            changed.append(row)
        missing = {each.fingerprint for each in errors if isinstance(each, encryption.MissingKey)}
        report.lacking.update(missing)
        if errors and not missing:
            report.damaged.append(f"{table.model._meta.model_name} {row.pk}")
    return changed


def _renew(text: str, *, is_wanted: bool, errors: list[Exception]) -> str:
    if not encryption.is_encrypted(text):
        return encrypting.result(text) if is_wanted else text
    if encryption.is_under_first_key(text):
        return text
    try:
        return encryption.encrypt(encryption.decrypt(text))
    except encryption.Unreadable as error:
        errors.append(error)
        return text
