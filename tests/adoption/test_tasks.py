"""A task of an adopted app means what it meant on a broker."""

import asyncio
import contextvars
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from celery import Task, chain, chord, group, signals
from celery.exceptions import ChordError, Ignore, TaskRevokedError
from django.core.checks import run_checks
from django.core.management import call_command
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from kombu.exceptions import EncodeError

from django_zmsched import InvalidOption, InvalidPayload, Worker, enqueue
from django_zmsched.contrib.celery import adopt
from django_zmsched.models import Job, TaskState
from django_zmsched.store import pruning
from django_zmsched.testing import drain, enqueued

pytestmark = pytest.mark.django_db


def warnings():
    return " ".join(each.msg for each in run_checks(tags=["zmsched"]) if each.id == "zmsched.W013")


def test_a_message_is_a_job_in_the_callers_transaction(add, capsys):
    with transaction.atomic():
        add.delay(0, 0)
        transaction.set_rollback(True)
    result = add.delay(1, y=2)
    assert (result.state, [job.name for job in enqueued()]) == ("PENDING", ["add"])
    assert drain() == 1 and result.get(1) == Job.objects.get(dedupe_key=result.id).result == 3
    assert not TaskState.objects.exists()
    call_command("zmsched", "explain", result.id)
    assert "Done" in capsys.readouterr().out


def test_arguments_and_results_are_in_celerys_json(task):
    same = task()(lambda *args, **kwargs: [args, kwargs])
    args = [Decimal("1.5"), datetime(2027, 1, 1, tzinfo=UTC), b"\xff", "\0🙂", {"$zmsched": 1}]
    result = same.delay(*args, ctx={1: float("inf")})
    drain()
    assert result.get(1) == [args, {"ctx": {"1": float("inf")}}]
    with pytest.raises(EncodeError):
        same.delay(object())
    with pytest.raises(InvalidPayload, match="over 1 MiB"):
        same.delay("x" * 2**20)


def test_an_id_that_is_sent_again_runs_again(add):
    add.apply_async((1, 1), task_id="fixed")
    result = add.apply_async((2, 2), task_id="fixed")
    assert drain() == 2 and result.get(1) == 4


def test_it_can_be_enqueued_by_name(app, add):
    sent = enqueue("add", {"x": 1, "y": Decimal(2)})
    assert drain() == 1 and app.AsyncResult(str(sent.id)).get(1) == Decimal(3)


def test_nothing_is_retried_unasked_whatever_the_defaults(task, settings, caplog):
    settings.ZMSCHED = {"JOB_DEFAULTS": {"attempts": 5, "atomic": True}}
    result = task()(lambda: {}["gone"]).delay()
    assert drain() == 1 and (Job.objects.get().state, result.state) == ("dead", "FAILURE")
    with pytest.raises(KeyError, match="gone"):
        result.get(1)
    assert [each.name for each in caplog.records if each.exc_info] == ["django_zmsched"]


def test_throws_rejects(task):
    result = task(throws=(KeyError,))(lambda: {}["gone"]).delay()
    drain()
    assert (Job.objects.get().reason, type(result.result)) == ("rejected", KeyError)


def test_a_retry_is_the_same_jobs_next_attempt(task, clock):
    seen = []

    @task(bind=True, max_retries=2)
    def flaky(self, n):
        seen.append((self.request.retries, n))
        raise self.retry(args=[n + 1], exc=OSError("down"), countdown=86400 * 90, queue="later")

    result = flaky.delay(0)
    assert drain() == 1 and (result.state, type(result.info)) == ("RETRY", OSError)
    job = Job.objects.get()
    assert (job.queue, job.next_attempt_at) == ("later", clock.now() + timedelta(days=90))
    for _ in range(3):
        clock.advance(timedelta(days=90))
        drain()
    assert seen == [(0, 0), (1, 1), (2, 2)] and result.state == "FAILURE"
    assert (job._reload().state, job.attempts, job.error_type) == ("dead", 3, "OSError")
    assert job.replay() and flaky.AsyncResult(result.id).state == "PENDING"
    assert drain() == 1 and seen[-1] == (0, 2)


def test_a_base_class_and_the_signals_see_the_request(task, hear):
    seen = []

    class Tenanted(Task):
        def __call__(self, *args, **kwargs):
            seen.append(self.request.tenant)
            return super().__call__(*args, **kwargs)

        def on_success(self, result, *others):
            seen.append(result)

    hear(signals.before_task_publish, lambda headers, **said: headers.update(tenant="acme"))
    hear(signals.task_prerun, lambda task_id, **said: seen.append(task_id))
    result = task(base=Tenanted, bind=True)(lambda self: self.request.id).delay()
    drain()
    assert seen == [result.id, "acme", result.id]


def test_routes_priorities_and_rates(app, add, task, settings):
    app.conf.task_routes = {"add": {"queue": "sums"}}
    limited = task(rate_limit="2/m")(lambda: None)
    add.apply_async((1, 1), priority=3)
    settings.ZMSCHED = {"ROUTES": {"add": "ours"}}
    add.delay(1, 1), add.apply_async((1, 1), queue="named")
    assert [(job.queue, job.priority) for job in enqueued()] == [
        ("sums", -3),
        ("ours", 0),
        ("named", 0),
    ]
    group(limited.s() for _ in range(5)).delay()
    assert drain() == 3 + 2


def test_expiry_and_revoking(app, add, hear, clock):
    revoked = []
    hear(signals.task_revoked, lambda request, expired, **said: revoked.append(expired))
    late, dated = add.apply_async((1, 1), expires=5), add.apply_async((1, 1), countdown=10)
    rest = chain(add.s(1, 1), add.s(1)).delay()
    dated.revoke(), rest.revoke()
    clock.advance(60)
    assert drain() == 1 and True in revoked
    assert {each.state for each in (late, dated, rest)} == {"REVOKED"}
    with pytest.raises(TaskRevokedError):
        late.get(1)


def test_a_state_on_the_way_is_progress_and_ignore_leaves_it(task):
    @task(bind=True)
    def imports(self):
        self.update_state(state="PROGRESS", meta={"current": 1, "total": 4})
        assert self.AsyncResult(self.request.id).state == "PROGRESS"
        raise Ignore

    result = imports.delay()
    drain()
    assert (result.state, result.info) == ("PROGRESS", {"current": 1, "total": 4})
    assert (Job.objects.get().state, Job.objects.get().progress) == ("done", (1, 4))


def test_canvas(app, add, task):
    total = task(name="total")(lambda numbers: sum(numbers))
    replaced = task(bind=True)(lambda self, n: self.replace(add.s(n, 100) | add.s(1)))
    nested = chord(
        [add.s(1, 1) | add.s(1), chord([add.s(2, 2)], total.s()), replaced.s(0)], total.s()
    )
    results = (nested | add.s(1000)).delay(), add.chunks([(1, 1), (2, 2)], 1).delay()
    results[1].save()
    drain()
    assert [each.get(1) for each in results] == [3 + 4 + 101 + 1000, [[2], [4]]]
    assert app.GroupResult.restore(results[1].id) == results[1]
    assert not Job.objects.exclude(state="done").exists()


@pytest.mark.parametrize("ending", ["raises", "cancelled"])
def test_a_chord_whose_member_fails_calls_its_errback(add, task, ending):
    seen = []
    errback = task()(lambda request, exc, traceback: seen.append(exc))
    members = [add.s(1, 1), add.s(1, None if ending == "raises" else 1)]
    result = chord(members, add.si(0, 0).on_error(errback.s())).delay()
    if ending == "cancelled":
        enqueued("add")[1].cancel()
    drain()
    assert [type(each) for each in (*seen, result.result)] == [ChordError] * 2


def test_a_result_is_kept_for_the_retention_whatever_the_default_keep(add, settings):
    settings.ZMSCHED = {"JOB_DEFAULTS": {"keep": 0}}
    result = add.delay(1, 2)
    assert drain() and not sum(pruning.prune()) and result.get(1) == 3


def test_a_chord_keeps_its_results_for_months(add, task, clock):
    total = task(name="total")(lambda numbers: sum(numbers))
    result = chord([add.s(1, 1), add.s(2, 2).set(countdown=86400 * 200)], total.s()).delay()
    for _ in range(2):
        drain()
        clock.advance(timedelta(days=100))
        sum(pruning.prune())
    assert drain() and result.get(1) == 6
    clock.advance(timedelta(days=8))
    assert sum(pruning.prune()) and not TaskState.objects.exists()


def test_a_configured_backend_is_still_written(app, add, clock):
    app.conf.result_backend = "cache+memory://"
    done, late = add.delay(1, 1), add.apply_async((1, 1), countdown=9, expires=1)
    clock.advance(2)
    drain()
    assert type(app.backend).__name__ == "CacheBackend"
    assert (done.get(1), late.state) == (2, "REVOKED")


def test_the_rest_stays_on_the_broker(app, add, task):
    app.conf.broker_url = "memory://"
    adopt(app, tasks=["add", "ad.*"])
    add.delay(1, 1), task()(lambda: None).apply_async(queue="the rest")
    with app.connection() as broker:
        assert broker.SimpleQueue("the rest").get(timeout=1).headers["task"] == "it"
    assert [job.name for job in enqueued()] == ["add"] and "'ad.*'" in warnings()


def test_eager_mode_stores_nothing(app, add):
    app.conf.task_always_eager = True
    assert add.delay(1, 1).get() == 2 and not enqueued()


def test_eager_jobs_run_a_chord(add, task, settings):
    settings.ZMSCHED = {"EAGER": True}
    total = task(name="total")(lambda numbers: sum(numbers))
    assert chord([add.s(1, 1), add.s(2, 2)], total.s()).delay().get(1) == 6


def test_eager_jobs_need_no_pool_of_connections(app, add, settings, monkeypatch):
    """Each sender would hold one while its task runs, so a long canvas would wait for ever."""
    settings.ZMSCHED = {"EAGER": True}
    monkeypatch.setattr(app.producer_pool, "acquire", lambda **how: pytest.fail("it took one"))
    long = chain(add.s(0, 0), *(group(add.si(n, n), add.si(1, 1)) | add.si(n, 1) for n in range(2)))
    assert long.delay().get(1) == 2


def test_the_first_protocol_is_refused(app, add):
    app.conf.task_protocol = 1
    with pytest.raises(InvalidOption, match="task_protocol 2"):
        add.delay(1, 1)


@pytest.mark.parametrize(
    "naive", [datetime.fromisoformat("2027-03-01T09:00"), "2027-03-01T09:00", "2027-03-01 09:00:00"]
)
def test_a_naive_date_is_in_utc_whatever_the_zones(app, add, settings, clock, naive):
    settings.TIME_ZONE = app.conf.timezone = "Asia/Tokyo"
    add.apply_async((1, 1), eta=naive), add.apply_async((1, 1), expires=naive)
    dated, expiring = enqueued()
    assert dated.due_at == expiring.expires_at == datetime(2027, 3, 1, 9, tzinfo=UTC)


def test_only_a_task_is_kept_from_waiting_for_a_result(add, task):
    done = add.delay(1, 1)
    waiting = task()(lambda: done.get(1)).delay()
    drain()
    assert "Never call result.get()" in str(waiting.result) and done.get(1) == 2


def test_a_state_from_outside_shows_until_the_task_gives_another(app, task):
    @task(bind=True)
    def pauses(self):
        own = self.AsyncResult(self.request.id)
        self.update_state(state="PROGRESS")
        contextvars.Context().run(app.backend.store_result, own.id, None, "PAUSED")
        paused = own.state
        self.update_state(state="PROGRESS")
        return [paused, own.state]

    result = pauses.delay()
    app.backend.store_result(result.id, None, "QUEUED")
    assert result.state == "QUEUED" and drain() == 1 and result.get(1) == ["PAUSED", "PROGRESS"]


@pytest.mark.django_db(transaction=True)
def test_an_async_view_can_send_and_poll_and_a_worker_is_set_up(app, add, hear):
    async def view():
        result = add.delay(1, 1)
        return result, result.state

    seen, app.conf.worker_pool = [], "threads"
    for name in ("worker_init", "worker_process_init", "worker_ready", "worker_shutdown"):
        hear(getattr(signals, name), lambda signal, **said: seen.append(signal.name))
    result, state = asyncio.run(view())
    assert (state, Worker().run_once(), result.get(1)) == ("PENDING", 1, 2)
    assert seen == ["worker_init", "worker_process_init", "worker_ready", "worker_shutdown"]


def test_a_plain_task_costs_no_statement_on_its_state(add):
    with CaptureQueriesContext(connection) as run:
        add.delay(1, 1), drain()
    assert [each["sql"] for each in run if TaskState._meta.db_table in each["sql"]] == []


@pytest.mark.parametrize("value", [{1}, object(), {(1, 2): 3}], ids=["set", "object", "key"])
def test_a_result_that_cannot_be_encoded_is_a_failure_to_whoever_reads_it(add, task, value):
    bodies = []
    odd, body = task()(lambda: value), task(name="body")(lambda found: bodies.append(found))
    alone, joined = odd.delay(), chord([add.s(1, 1), odd.s()], body.s()).delay()
    drain()
    assert (alone.state, type(alone.result).__name__) == ("FAILURE", "EncodeError")
    assert (joined.state, bodies) == ("FAILURE", [])
    assert [each.state for each in enqueued("it")] == ["done"] * 2
