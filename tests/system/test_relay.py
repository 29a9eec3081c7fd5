"""The relay, with a real broker and real Celery workers."""

import base64
import json
import signal
import threading
from datetime import timedelta
from itertools import pairwise

import pytest
import redis
from django.core.management import call_command
from django.db import transaction
from django.db.backends.signals import connection_created
from django.utils import timezone
from opentelemetry.sdk.trace import TracerProvider

from django_zmsched import Limit, Worker, enqueue
from django_zmsched import job as declare
from django_zmsched.declare.jobspec import spec_of
from django_zmsched.execution.runners.resources import Resources
from django_zmsched.models import Job, Replica
from django_zmsched.runtime.relay import receiver as far_end
from django_zmsched.runtime.worker import publisher
from django_zmsched.store.jobs import claims, lifecycle, messages
from tests.app import relayed, tasks
from tests.app.celery import RELAYED, start_worker
from tests.app.models import Effect
from tests.support.rows import sql
from tests.support.servers import HOST, Redis, free_port
from tests.support.threads import in_thread, uncommitted
from tests.support.turns import check_tenants
from tests.support.waiting import until
from tests.system.test_http import Served

ZMSCHED = {**RELAYED, "MODULES": [*RELAYED["MODULES"], "relayed"], "LEASE": 1.5}
record = tasks.record.using(queue="relayed")
on_postgres = pytest.mark.only("postgresql")

DIE = """
import os
from django_zmsched.contrib.celery import CeleryTransport
publish = CeleryTransport.publish
CeleryTransport.publish = lambda *args: ({publishes} and publish(*args), os._exit(9))
"""


def reaches(job, state):
    until(lambda: job._reload().state == state, explain=lambda: (job.state, job.history))
    return job


def effects():
    return sorted(Effect.objects.values_list("key", flat=True))


def events(job):
    return [each["event"] for each in job._reload().history]


class Site:
    """A broker, and the processes on either side of it."""

    def __init__(self, fleet, broker):
        self.fleet, self.broker = fleet, broker
        self.redis = redis.Redis.from_url(broker.url)

    def relay(self, zmsched=None, **options):
        zmsched = {**ZMSCHED, **(zmsched or {})}
        options["CELERY_BROKER_URL"] = self.broker.url
        return self.fleet.start("--no-schedules", zmsched=zmsched, **options)

    def worker(self, zmsched=None, **options):
        zmsched = {**ZMSCHED, **(zmsched or {})}
        return start_worker(self.fleet, self.broker.url, zmsched=zmsched, **options)

    def messages(self):
        return self.redis.lrange("relayed", 0, -1)


@pytest.fixture
def site(require, fleet, settings):
    require(Redis.installed(), "redis-server")
    settings.ZMSCHED = {"MODULES": ["tasks", "relayed"]}
    with Redis() as broker:
        site = Site(fleet, broker)
        yield site
        site.redis.close()


@on_postgres
@pytest.mark.slow
def test_an_isolated_job_can_die_alone_on_the_fleet_too(site):
    zmsched = {"MODULES": [*ZMSCHED["MODULES"], "isolated"], "LEASE": 6}
    site.relay(zmsched), site.worker(zmsched, pool="prefork")
    sent = enqueue("dies", {"how": "exit"}, queue="relayed")
    assert reaches(sent, "done").attempts == 2 and "status 3" in str(sent.history)


@on_postgres
@pytest.mark.parametrize("pool", ["prefork", "threads", "solo"])
@pytest.mark.slow
def test_a_job_on_the_fleet_is_a_job_like_any_other(site, tmp_path, pool):
    replica, worker = site.relay(), site.worker(pool=pool)
    gated = tasks.gated.using(queue="relayed")
    plain = record.enqueue("plain")
    seen = relayed.context.using(correlation_id="r-1", metadata={"tenant": 7}).enqueue()
    atomic = tasks.record_atomic.using(queue="relayed").enqueue("atomic")
    others = [atomic, relayed.asynchronous.enqueue(), relayed.disconnects.enqueue()]
    limited = [relayed.limited.enqueue() for _ in range(3)]
    late = gated.using(timeout=0.2, attempts=1).enqueue(str(tmp_path), obedient=True)

    assert reaches(plain, "done").result == "plain"
    assert reaches(seen, "done").result == ["r-1", {"tenant": 7}]
    assert [reaches(job, "done").attempts for job in others] == [1, 1, 2]
    assert reaches(late, "dead").error_type == "TimeoutError"
    spans = sorted(reaches(job, "done").result for job in limited)
    assert all(first[1] <= second[0] for first, second in pairwise(spans))
    assert effects() == ["async", "atomic", "plain", "reconnected"]
    assert not Effect.objects.filter(pid=replica.pid).exists()

    running = reaches(gated.enqueue(str(tmp_path), obedient=True), "running")
    until(lambda: len((tmp_path / "started").read_text().split()) == 2)
    serves = Replica.objects.get(name=running._reload().replica).serves
    assert serves == {"fleet": True, "stamps": True}
    running.cancel()
    until(lambda: len((tmp_path / "ended").read_text().split()) == 2)
    assert worker.stop() == 0
    assert Replica.objects.count() == 1


@on_postgres
@pytest.mark.slow
def test_the_fleet_serves_tenants_as_a_replica_does(site):
    zmsched = {"MODULES": [*ZMSCHED["MODULES"], "paired"], "LEASE": 6}
    check_tenants("relayed", lambda: (site.relay(zmsched), site.worker(zmsched, pool="prefork")))


@on_postgres
@pytest.mark.slow
def test_a_relay_that_is_killed_before_or_after_it_publishes(site):
    site.worker()
    for publishes in (False, True):
        job = record.enqueue(f"published: {publishes}")
        assert site.relay(prelude=DIE.format(publishes=publishes)).wait() == 9
        if not publishes:
            assert (job._reload().state, job.started_at) == ("running", None)
            successor = site.relay()
            reaches(job, "done")
            successor.stop()
        assert (reaches(job, "done").attempts, job.crashes) == (1, 0)
    assert effects() == ["published: False", "published: True"]


@on_postgres
@pytest.mark.slow
def test_a_broker_that_stops_and_then_loses_its_messages(site):
    site.relay()
    first = reaches(record.enqueue("flushed"), "published")
    site.redis.flushall()
    site.broker.stop()
    second = record.enqueue("refused")
    until(lambda: "not-published" in events(second))
    site.broker.start()
    site.worker(pool="solo")

    assert [reaches(job, "done").attempts for job in (first, second)] == [1, 1]
    assert "not-picked-up" in events(first)
    assert effects() == ["flushed", "refused"]


@on_postgres
def test_messages_that_are_doubled_cancelled_moved_or_expired(site):
    site.relay(zmsched={"LEASE": 60})
    secret = "for the handler alone"
    doubled = record.enqueue("doubled", secret)
    cancelled = record.enqueue("cancelled")
    moved = record.using(dedupe_key="moved").enqueue("moved")
    for job in (doubled, cancelled, moved):
        reaches(job, "published")
    expired = reaches(record.using(expires=2).enqueue("expired"), "published")
    bodies = b"".join(m + base64.b64decode(json.loads(m)["body"]) for m in site.messages())
    assert str(doubled.id).encode() in bodies
    assert secret.encode() not in bodies
    site.redis.lpush("relayed", *site.messages())
    cancelled.cancel()
    tasks.record.move("moved", due_at=timezone.now() + timedelta(days=1))
    until(lambda: timezone.now() > expired.expires_at)
    worker = site.worker(pool="threads", concurrency=8)
    until(lambda: worker.output.count("succeeded") == 8, explain=lambda: worker.output)

    assert effects() == ["doubled"]
    assert (expired._reload().state, expired.reason) == ("cancelled", "expired")
    tasks.record.move("moved", due_at=timezone.now())
    reaches(moved, "done")
    assert effects() == ["doubled", "moved"]


@on_postgres
@pytest.mark.slow
def test_a_worker_that_is_killed_in_the_middle_of_a_job(site, tmp_path):
    site.relay()
    worker = site.worker()
    job = tasks.gated_atomic.using(queue="relayed").enqueue(str(tmp_path))
    until((tmp_path / "started").exists)
    worker.kill()
    (tmp_path / "go").touch()
    site.worker(pool="solo")

    assert reaches(job, "done").attempts == 1
    assert "lost" in events(job)
    assert effects() == ["gated"]


@on_postgres
@pytest.mark.slow
def test_a_job_that_kills_its_process_ends_as_crashed(site, tmp_path):
    site.relay()
    site.worker(zmsched={"LEASE": 1}, concurrency=4)
    poison, healthy = relayed.poison.enqueue(str(tmp_path)), record.enqueue("healthy")

    assert (reaches(poison, "dead").reason, poison.attempts) == ("crashed", 0)
    assert len((tmp_path / "poisoned").read_text().split()) == lifecycle.CRASHED
    assert reaches(healthy, "done").attempts == 1


@on_postgres
@pytest.mark.slow
def test_celerys_soft_limit_is_a_timeout_and_a_cold_shutdown_spends_nothing(site, tmp_path):
    site.relay()
    worker = site.worker(concurrency=1, CELERY_TASK_SOFT_TIME_LIMIT=1)
    gated = tasks.gated.using(queue="relayed", attempts=1)
    assert reaches(gated.enqueue(str(tmp_path), obedient=True), "dead").error_type == "TimeoutError"
    worker.kill()

    worker = site.worker(concurrency=1)
    job = gated.enqueue(str(tmp_path), obedient=True)
    until(lambda: len((tmp_path / "started").read_text().split()) == 2)
    worker.signal(signal.SIGQUIT)
    worker.wait()
    assert (reaches(job, "published").attempts, job.crashes) == (0, 0)


@on_postgres
@pytest.mark.slow
def test_a_trace_crosses_the_broker_and_the_relay_is_measured(site, settings):
    middleware = ["django_zmsched.contrib.opentelemetry.OpenTelemetryMiddleware"]
    settings.ZMSCHED = {**settings.ZMSCHED, "MIDDLEWARE": middleware}
    served = Served(site.fleet, zmsched=ZMSCHED, CELERY_BROKER_URL=site.broker.url)
    with TracerProvider().get_tracer("web").start_as_current_span("request") as request:
        job = reaches(relayed.traced.enqueue(), "published")
    assert served.metric("published_jobs") == 1
    site.worker(pool="solo", zmsched={"MIDDLEWARE": middleware})

    assert reaches(job, "done").result == request.get_span_context().trace_id
    assert served.metric("publishes_total", queue="relayed", outcome="acknowledged") >= 1
    assert served.metric("enqueue_lag_seconds_count", queue="relayed") >= 1
    site.broker.stop()
    record.enqueue("refused")
    until(lambda: served.metric("publishes_total", queue="relayed", outcome="failed"))


class Memory:
    sent: list[publisher.Message] = []
    up = True

    def publish(self, message):
        self.sent.append(message)
        if not self.up:
            raise ConnectionError


@pytest.fixture
def sent(settings, running, monkeypatch):
    """The messages of a relay that runs in this process."""
    settings.ZMSCHED = {
        "POLL_INTERVAL": 0.05,
        "QUEUES": {"relayed": {"transport": f"{__name__}.Memory"}},
    }
    monkeypatch.setattr(Memory, "sent", [])
    monkeypatch.setattr(far_end, "_receivers", {})
    running(Worker([tasks, relayed])).start()
    yield Memory.sent
    far_end.leave()


def deliver(message):
    far_end.of_this_process().run(message.job_id, message.token, message.name)


@on_postgres
def test_an_idle_receiver_keeps_only_its_heartbeats_connection(sent, settings, monkeypatch):
    def note_backend(connection, **kwargs):
        if threading.current_thread().name in ("zmsched-receiver", "zmsched-slot"):
            backends.append(connection.connection.info.backend_pid)

    backends = []
    monkeypatch.setattr(Resources, "IDLE_SECONDS", 0.3)
    settings.ZMSCHED = {**settings.ZMSCHED, "LEASE": 3}
    jobs = [reaches(record.enqueue(key), "published") for key in "ab"]
    connection_created.connect(note_backend)
    deliver(sent[0])
    assert len(backends) >= 2
    until(lambda: not sql("SELECT 1 FROM pg_stat_activity WHERE pid = ANY(%s)", backends), 10)
    deliver(sent[1])
    assert [each._reload().state for each in jobs] == ["done", "done"]


def test_a_slow_fleet_is_not_flooded(clock, sent, monkeypatch):
    monkeypatch.setattr(publisher, "MOST_OUTSTANDING", 1)
    job = reaches(record.enqueue("slow"), "published")
    waits = []
    for times in range(2, 6):
        waits.append((job.next_attempt_at - clock.now()).total_seconds())
        clock.advance(waits[-1])
        until(lambda times=times: events(job).count("published") == times)
    behind = record.enqueue("behind")
    reaches(tasks.record.enqueue("local"), "done")

    assert waits == [120, 240, 480, 960]
    assert (len(sent), behind._reload().state) == (5, "pending")
    deliver(sent[0])
    assert job._reload().state == "done"
    reaches(behind, "published")


def test_a_message_can_be_sent_again_at_once_and_the_job_keeps_its_due_time(clock, sent):
    job = reaches(record.enqueue("lost"), "published")
    clock.advance(120)
    until(lambda: events(job).count("published") == 2)
    clock.advance(5)
    deliver(sent[1])
    assert (job._reload().started_at - job.next_attempt_at).total_seconds() == 125

    job = reaches(record.enqueue("flushed"), "published")
    call_command("zmsched", "run", "--all", "--state=published")
    until(lambda: events(job) == ["published", "hurried", "published"])


def test_a_failing_broker_is_probed_by_one_job_at_a_time(sent, monkeypatch):
    monkeypatch.setattr(Memory, "up", False)
    first = record.enqueue("first")
    until(lambda: "not-published" in events(first))
    with transaction.atomic():
        jobs = [record.enqueue("waiting") for _ in range(5)]
    until(lambda: len(sent) >= 2)

    assert sum(job._reload().token > 0 for job in jobs) <= 1
    monkeypatch.setattr(Memory, "up", True)
    assert [reaches(job, "published").attempts for job in [first, *jobs]] == [0] * 6


def test_a_garbled_message_fails_alone(sent):
    with pytest.raises(ValueError, match="UUID"):
        in_thread(deliver, publisher.Message("7", 1, "record", "relayed", "")).result(30)


def test_a_name_that_the_fleet_lacks_spends_nothing(sent, caplog):
    job = reaches(enqueue("relayed.context", queue="relayed"), "published")
    deliver(sent[0])

    assert (job._reload().state, job.attempts) == ("published", 0)
    assert "is not in this worker's code" in caplog.text


@on_postgres
def test_a_message_waits_for_a_change_that_is_not_committed_and_holds_up_no_other(sent):
    locked, free = (reaches(record.enqueue(key), "published") for key in ("locked", "free"))
    with uncommitted(locked.cancel, commit=False):
        waiting = in_thread(deliver, sent[0])
        until(lambda: far_end.of_this_process().deliveries)
        deliver(sent[1])
        assert (free._reload().state, waiting.done()) == ("done", False)

    reaches(locked, "done")


def test_a_suspect_runs_alone_in_a_pool_of_threads(sent, tmp_path):
    neighbour = reaches(tasks.gated.using(queue="relayed").enqueue(str(tmp_path)), "published")
    suspect = reaches(record.enqueue("suspect"), "published")
    Job.objects.filter(pk=suspect.pk).update(crashes=lifecycle.RUNS_ALONE)
    in_thread(lambda: deliver(sent[0]))
    until((tmp_path / "started").exists)
    in_thread(lambda: deliver(sent[1]))
    reaches(suspect, "running")
    (tmp_path / "go").touch()

    reaches(suspect, "done")
    alone = next(each for each in suspect.history if each["event"] == "running-alone")
    assert alone["at"] >= neighbour._reload().finished_at


@pytest.mark.once
def test_check_says_when_no_celery_app_is_registered(fleet):
    check = fleet.manage("check", zmsched={"QUEUES": RELAYED["QUEUES"]})

    assert check.wait() == 1
    assert "register(app)" in check.output


def test_what_is_sent_and_not_yet_marked_counts_as_outstanding(db):
    for key in "abc":
        record.enqueue(key)
    claims.claim("relay", "relayed", ["record"], 2, to_run=False)
    claims.claim("worker", "relayed", ["record"], 1)
    assert messages.outstanding("relayed", 0) == 2


def test_a_fleet_whose_code_has_another_limit_still_runs_the_job(sent):
    newer = declare(name="record", limit=Limit("crm", running=2))(lambda key: "ran")
    far_end.of_this_process().jobs = {"record": spec_of(newer)}
    job = reaches(record.enqueue("a"), "published")
    deliver(sent[0])
    assert job._reload().result == "ran"


@on_postgres
def test_the_relay_goes_on_to_the_next_broker(site):
    urls = f"redis://{HOST}:{free_port()}/0;{site.broker.url}"
    site.fleet.start("--no-schedules", zmsched=ZMSCHED, CELERY_BROKER_URL=urls)
    assert events(reaches(record.enqueue("a"), "published"))[0] == "published"
    assert site.messages()
