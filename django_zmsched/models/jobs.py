import asyncio
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from asgiref.sync import sync_to_async
from django.db import models, router
from django.utils.translation import gettext_lazy as _

from .. import encryption, payloads
from ..common import values
from ..declare import limits, registry, results
from ..declare.stored_options import StoredOptions
from ..exceptions import InvalidPayload
from .cluster import Replica
from .schema import DecryptingTextField, ExactCharField, PartialIndex, StampField, UnicodeTextField
from .workflows import Step

UNFINISHED = ("pending", "running", "published")
FAILED = ("dead", "cancelled")
FINISHED = ("done", *FAILED)
#: The stages in which a pending job waits only for a worker.
CLAIMABLE = ("ready", "turn")
#: In `Replica.progress`, a job's detail is stored under its id plus this suffix.
DETAIL = ":detail"
#: The entries of an event in a job's history that can quote an error.
ERROR_TEXTS = ("traceback", "why")


class Progress(NamedTuple):
    done: float
    total: float | None


def _decrypted(event: dict[str, Any]) -> dict[str, Any]:
    texts = (each for each in ERROR_TEXTS if isinstance(event.get(each), str))
    return event | {each: encryption.shown(event[each]) for each in texts}


def _is_event(entry: object) -> bool:
    return (
        isinstance(entry, dict)
        and isinstance(entry.get("at"), datetime)
        and isinstance(entry.get("event"), str)
        and isinstance(entry.get("times", 1), int)
    )


class Job(models.Model):
    """One accepted job. `store.jobs.lifecycle` holds every way in which it changes."""

    class State(models.TextChoices):
        PENDING = "pending", _("pending")
        RUNNING = "running", _("running")
        PUBLISHED = "published", _("published")
        DONE = "done", _("done")
        DEAD = "dead", _("dead")
        CANCELLED = "cancelled", _("cancelled")

    id = models.UUIDField(primary_key=True)
    name = ExactCharField(_("name"), max_length=200)
    queue = ExactCharField(_("queue"), max_length=100, default="default")
    priority = models.IntegerField(_("priority"), default=0)
    state = ExactCharField(_("state"), max_length=10, choices=State, default="pending")
    reason = models.CharField(_("reason"), max_length=20, default="")
    #: What a pending job waits for: its time (`later`), a limit (`held`) or a worker (`ready`).
    #: A job with a fair key waits for a worker as `turn`, since it is claimed in its key's turn.
    stage = ExactCharField(max_length=5, default="ready")
    #: Goes up whenever a replica claims or loses the job, so a former owner's writes match no row.
    token = models.IntegerField(default=0)
    #: A random id for the present claim. A worker's writes must match it as well as `token`, since
    #: a database failover can give out the same token twice.
    claim_id = models.BigIntegerField(null=True)
    #: The `claim_id` of the last claim that was ended by cancelling or moving the job. The worker
    #: that held that claim reads this to learn why it lost the job.
    revoked_claim_id = models.BigIntegerField(null=True)
    #: The value of `token` in the last attempt that had a process to itself (so a crash can be
    #: blamed on this job), and its value in the last attempt that timed out.
    alone_token = models.IntegerField(null=True)
    timed_out_token = models.IntegerField(null=True)
    #: The value of `token` when the job was cancelled only because its parent no longer wanted it.
    #: While the two are equal, another workflow or a batch may revive the job.
    orphaned_token = models.IntegerField(null=True)
    attempts = models.IntegerField(_("attempts"), default=0)
    crashes = models.SmallIntegerField(default=0)
    #: How many runs in a row were cut short through no fault of the handler, as by a shutdown.
    setbacks = models.IntegerField(null=True)
    replica = ExactCharField(_("replica"), max_length=100, null=True)

    enqueued_at = models.DateTimeField(_("enqueued at"))
    due_at = models.DateTimeField(_("due at"))
    next_attempt_at = models.DateTimeField(_("next attempt at"))
    #: When the job expires if it has not started by then. This is cleared when the job starts.
    expires_at = models.DateTimeField(_("expires at"), null=True)
    started_at = models.DateTimeField(_("started at"), null=True)
    finished_at = models.DateTimeField(_("finished at"), null=True)
    #: When to delete a done job that has the option `keep`. For others, RETENTION decides.
    kept_until = models.DateTimeField(null=True)
    stamp = StampField()

    #: While a job's state is `published` (sent to a broker), `next_attempt_at` holds the time at
    #: which to send it again. This field then keeps the time at which it was due, as it does while
    #: the job waits for an encryption key.
    published_for = models.DateTimeField(null=True)
    lost_messages = models.IntegerField(null=True)
    failed_publishes = models.IntegerField(null=True)

    #: How many times a checkpoint of this job has been written. A worker's write succeeds only if
    #: the worker has the same count. So if a database failover loses a checkpoint, the handler
    #: cannot go on as if it had been stored.
    checkpoints = models.IntegerField(null=True)
    #: What the job waits for, such as `sleep:trial`. Several waits at once give `any:<first name>`.
    waits_for = ExactCharField(max_length=210, null=True)
    #: The sleeps and waits in which the job was last suspended, as a JSON list of `Awaited`.
    waits_json = UnicodeTextField(null=True)
    #: Set while a parent or a batch waits to be told that this job has finished. It is the earliest
    #: time at which to tell them.
    awaited_at = models.DateTimeField(null=True)

    dedupe_key = UnicodeTextField(_("dedupe key"), null=True)
    coalesce_key = UnicodeTextField(_("coalesce key"), null=True)
    debounce_key = UnicodeTextField(_("debounce key"), null=True)
    #: A hash of whichever of those keys it has, which is too long to index and compare exactly.
    key_digest = ExactCharField(max_length=40, null=True)
    #: The kind of key and the job's name, as in `dedupe:mail.send`, while this job holds its key.
    #: It is set to NULL when the job gives the key up, so that another job can use it.
    key_scope = ExactCharField(max_length=210, null=True)
    dedupe_seconds = models.BigIntegerField(default=0)

    correlation_id = ExactCharField(_("correlation id"), max_length=200, null=True)
    fair_key = ExactCharField(_("fair key"), max_length=100, null=True)
    #: The line in which the job waits for its limits; see `declare.limits.Filing`.
    limit_key = ExactCharField(_("limit"), max_length=200, null=True)
    #: The limit keys that the job needs room under, in JSON, unless that is `limit_key` alone.
    limit_keys_json = UnicodeTextField(null=True)
    #: For the first held job of a line that shares its limits: the limit key that has no room for
    #: it, and its place among the other lines that wait for that key.
    blocked_by = ExactCharField(max_length=200, null=True)
    blocked_at = models.DateTimeField(null=True)
    batch_id = models.UUIDField(_("batch"), null=True)
    #: For an item of a bulk job: a hash of what the items of one call must have in common.
    bulk_group = ExactCharField(max_length=16, null=True)
    #: The most items that may share a call with this one. It is halved each time such a call fails.
    bulk_size = models.IntegerField(null=True)

    # These are text columns, because PostgreSQL's JSON type reorders keys and reformats numbers.
    payload_json = UnicodeTextField(default="{}")
    metadata_json = UnicodeTextField(null=True)
    options_json = UnicodeTextField(null=True)
    result_json = UnicodeTextField(null=True)
    progress_json = UnicodeTextField(null=True)
    #: The `detail` that the handler last reported with its progress.
    detail_json = UnicodeTextField(null=True)
    history_json = UnicodeTextField(null=True)
    error_type = ExactCharField(_("error"), max_length=200, default="")
    error_text = UnicodeTextField(null=True)
    error = DecryptingTextField(_("traceback"), default="")

    #: True if the enqueue that returned this instance made a new job, and did not find one.
    created = False
    #: Set by `lifecycle.end`, so that saving this instance sends the `job_finished` signal.
    just_ended = False

    class Meta:
        verbose_name = _("job")
        verbose_name_plural = _("jobs")
        default_permissions = ["view", "change"]
        permissions = [("view_job_data", "Can view payloads, results and tracebacks")]
        # All are partial, so a job's row is only in the indexes that its state and options need.
        indexes = [
            PartialIndex(
                name="zmsched_job_ready",
                fields=["queue", "name", "-priority", "next_attempt_at", "id"],
                where={"state": "pending", "stage": "ready"},
            ),
            PartialIndex(
                name="zmsched_job_turn",
                fields=["queue", "name", "-priority", "fair_key", "next_attempt_at", "id"],
                where={"state": "pending", "stage": "turn"},
            ),
            PartialIndex(
                name="zmsched_job_later",
                fields=["next_attempt_at"],
                where={"state": "pending", "stage": "later"},
            ),
            PartialIndex(
                name="zmsched_job_later_by_queue",
                fields=["queue", "priority", "next_attempt_at", "id"],
                where={"state": "pending", "stage": "later"},
            ),
            PartialIndex(
                name="zmsched_job_expiring",
                fields=["expires_at"],
                where={"state": "pending", "expires_at__isnull": False},
            ),
            PartialIndex(
                name="zmsched_job_running", fields=["replica"], where={"state": "running"}
            ),
            PartialIndex(
                name="zmsched_job_published",
                fields=["next_attempt_at"],
                where={"state": "published"},
            ),
            PartialIndex(
                name="zmsched_job_finished",
                fields=["state", "dedupe_seconds", "finished_at"],
                where={"finished_at__isnull": False},
            ),
            PartialIndex(
                name="zmsched_job_kept", fields=["kept_until"], where={"kept_until__isnull": False}
            ),
            PartialIndex(
                name="zmsched_job_key",
                fields=["key_digest", "key_scope"],
                where={"key_digest__isnull": False},
                unique=True,
            ),
            PartialIndex(
                name="zmsched_job_correlation",
                fields=["correlation_id"],
                where={"correlation_id__isnull": False},
            ),
            PartialIndex(
                name="zmsched_job_limited",
                fields=["limit_key", "state", "stage", "-priority", "next_attempt_at", "id"],
                where={"limit_key__isnull": False},
            ),
            PartialIndex(
                name="zmsched_job_ordered",
                fields=["limit_key", "due_at", "id"],
                where={"state": "pending", "limit_key__isnull": False},
            ),
            PartialIndex(
                name="zmsched_job_blocked",
                fields=["blocked_by", "-priority", "blocked_at", "id"],
                where={"state": "pending", "stage": "held", "blocked_by__isnull": False},
            ),
            PartialIndex(
                name="zmsched_job_batch",
                fields=["batch_id", "state"],
                where={"batch_id__isnull": False},
            ),
            PartialIndex(
                name="zmsched_job_awaited",
                fields=["awaited_at"],
                where={"awaited_at__isnull": False, "finished_at__isnull": False},
            ),
        ]

    def __str__(self) -> str:
        return f"{self.name} {self.id}"

    @property
    def finished(self) -> bool:
        return self.state not in UNFINISHED

    @property
    def key(self) -> str | None:
        """The job's dedupe, coalesce or debounce key. It has at most one."""
        key: str | None = self.dedupe_key or self.coalesce_key or self.debounce_key
        return key

    @property
    def limit_keys(self) -> tuple[str, ...]:
        return limits.Filing(self.limit_key, self.limit_keys_json).keys

    @property
    def named_limit_keys(self) -> list[str]:
        """The limit keys that come from the job's own limits, and not from a debounce key."""
        return [key for key in self.limit_keys if not limits.is_internal(key)]

    @property
    def payload(self) -> Any:
        return payloads.decode(encryption.decrypt(self.payload_json))

    @property
    def metadata(self) -> Any:
        return payloads.decode(encryption.decrypt(self.metadata_json or "{}"))

    @property
    def options(self) -> StoredOptions:
        return StoredOptions.decode(self.options_json)

    @property
    def result(self) -> Any:
        """What the handler returned. Raises `InvalidPayload` if that could not be stored."""
        return registry.read_result(self.name, self.result_json)

    @property
    def why_no_result(self) -> str | None:
        """Why what the handler returned was not stored, or None if it was or may have been."""
        return results.why_missing(encryption.shown(self.result_json))

    @property
    def history(self) -> list[dict[str, Any]]:
        """The events between the enqueue and the end. Each is a dict with `at` and `event`."""
        return [*map(_decrypted, self.stored_history)]

    @property
    def stored_history(self) -> list[dict[str, Any]]:
        """The history as it is stored, in which the texts of errors may be encrypted."""
        with suppress(InvalidPayload):
            events = payloads.decode(self.history_json or "[]")
            if isinstance(events, list) and all(map(_is_event, events)):
                return events
        # The history is only a record, so damage to it must not keep the job from running.
        return [{"at": self.enqueued_at, "event": "history-lost", "token": 0}]

    @property
    def progress(self) -> Progress | None:
        """The last `(done, total)` that the handler reported.

        Reading this for a running job makes a database query.
        """
        live = self.state == "running"
        reported = self._live("") if live else payloads.decode(self.progress_json or "null")
        return Progress(*reported) if reported else None

    @property
    def progress_detail(self) -> Any:
        """The last `detail` that the handler reported with its progress.

        Reading this for a running job makes a database query.
        """
        reported = self._live(DETAIL) if self.state == "running" else self.detail_json
        return payloads.decode(encryption.decrypt(reported or "null"))

    def _live(self, suffix: str) -> Any:
        owner = Replica.objects.using(router.db_for_write(Job)).filter(name=self.replica)
        return (owner.values_list("progress", flat=True).first() or {}).get(f"{self.id}{suffix}")

    @property
    def error_message(self) -> str:
        """The text of the last error, without its type or its traceback."""
        if not self.error_type:  # A success clears the type, but not the text.
            return ""
        if self.error_text is not None:
            return encryption.shown(self.error_text)
        # Release 1.0 stored no `error_text`, so take the message from the end of the traceback.
        last_line = rf"^(?:\S+\.)?{re.escape(self.error_type)}(?:: |$)"
        _, *messages = re.split(last_line, self.error, flags=re.MULTILINE)
        return messages[-1].removesuffix("\n") if messages else ""

    @property
    def steps(self) -> list[Step]:
        """The job's steps and waits, in the order in which they were recorded. This is a query."""
        steps = Step.objects.using(router.db_for_write(Job)).filter(job_id=self.pk)
        return list(steps.order_by("id"))

    def send(self, name: str, value: object = None, dedupe_key: str | None = None) -> bool:
        """Send the job an event, in the caller's transaction.

        Returns False if the job has finished.
        """
        from ..enqueueing import api  # Imported late, since `enqueueing` imports the models.

        return api.send(models.Q(pk=self.pk), name, value, dedupe_key)

    async def asend(self, name: str, value: object = None, dedupe_key: str | None = None) -> bool:
        return await sync_to_async(self.send)(name, value, dedupe_key)

    def wait(self, timeout: values.Duration | None = None) -> "Job":
        """Refresh the job until it has finished and has its result, or raise `TimeoutError`."""
        pauses = self._pauses(timeout)
        while not self._reload()._has_result:
            time.sleep(next(pauses))
        return self

    async def async_wait(self, timeout: values.Duration | None = None) -> "Job":
        """Like `wait`, but it holds no thread between its queries."""
        pauses = self._pauses(timeout)
        while not (await sync_to_async(self._reload)())._has_result:
            await asyncio.sleep(next(pauses))
        return self

    @property
    def _has_result(self) -> bool:
        return self.finished and self.result_json != results.PENDING

    def _pauses(self, timeout: values.Duration | None) -> Iterator[float]:
        """Return ever longer pauses for a wait. Asking for one past the timeout raises."""
        seconds = values.span(values.LONGEST if timeout is None else timeout, "timeout")
        deadline = time.monotonic() + seconds.total_seconds()

        def pauses(pause: float) -> Iterator[float]:
            while (left := deadline - time.monotonic()) > 0:
                yield min(pause := min(pause * 1.5, 0.25), left)
            state = "running" if self.finished else self.state
            raise TimeoutError(f"job {self} is still {state} after {seconds}")

        return pauses(0.005)

    def cancel(self) -> bool:
        """Cancel the job, in the caller's transaction. Returns False if the job has finished."""
        from ..enqueueing import api

        return self._changed(api.cancel(models.Q(pk=self.pk)))

    async def acancel(self) -> bool:
        return await sync_to_async(self.cancel)()

    def replay(self) -> bool:
        """Revive a dead job, with its attempts reset. Returns False if the job is not dead."""
        from ..enqueueing import api

        return self._changed(api.replay(models.Q(pk=self.pk)))

    async def areplay(self) -> bool:
        return await sync_to_async(self.replay)()

    def _changed(self, changed: bool) -> bool:
        try:
            self._reload()
        except Job.DoesNotExist:
            return False
        return changed

    def _reload(self) -> "Job":
        self.refresh_from_db(using=router.db_for_write(Job))
        return self
