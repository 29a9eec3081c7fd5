"""Keys, limits, batches and wake-ups across real processes."""

import time

import pytest

from django_zmsched import batch, enqueue_many
from django_zmsched.models import Job, Replica
from tests.app import limited
from tests.app.models import Effect
from tests.app.tasks import record
from tests.support.waiting import until


def test_three_replicas_call_back_once_for_each_batch(fleet):
    for _ in range(3):
        fleet.start(zmsched={"MODULES": ["tasks", "limited"], "LEASE": 20})
    until(lambda: Replica.objects.count() == 3, timeout=60)
    then = limited.summary.prepare()
    ids = [batch([record.prepare("m")] * 6, then=then).id for _ in range(15)]
    until(lambda: Job.objects.filter(state="done").count() == 15 * 7, timeout=90)
    summaries = Effect.objects.exclude(key="m").values_list("key", "detail")
    assert sorted(summaries) == sorted((f"summary {id}", "6") for id in ids)


PRODUCER = """
import random
from django.db import transaction
from django_zmsched import enqueue_many
from tests.app.tasks import record

keys = random.sample(range(1000), 1000)
created = 0
if {in_bulk}:
    created = enqueue_many(record.using(dedupe_key=str(key)).prepare("x") for key in keys)
else:
    for key in sorted(keys):
        with transaction.atomic():
            created += record.using(dedupe_key=str(key)).enqueue("x").created
print("created", created)
"""


@pytest.mark.only("postgresql")
@pytest.mark.slow
def test_eight_processes_enqueue_the_same_thousand_keys(fleet):
    producers = [
        fleet.manage("shell", "-v0", "-c", PRODUCER.format(in_bulk=each % 4 == 0))
        for each in range(8)
    ]
    assert [each.wait(180) for each in producers] == [0] * 8
    assert sum(int(each.output.split()[-1]) for each in producers) == 1000 == Job.objects.count()


def details(key):
    return list(Effect.objects.filter(key=key).order_by("pk").values_list("detail", flat=True))


def test_three_replicas_keep_every_limit(fleet):
    for _ in range(3):
        fleet.start(zmsched={"MODULES": ["limited"], "LEASE": 20})
    until(lambda: Replica.objects.count() == 3, timeout=60)
    enqueue_many(limited.sync.prepare(tenant) for tenant in "ab" for _ in range(25))
    enqueue_many(limited.call.prepare() for _ in range(25))
    enqueue_many(limited.post.prepare(account, number) for number in range(12) for account in "ab")
    until(lambda: Job.objects.filter(state="done").count() == 99, timeout=90)
    for key in "ab":
        spans = [tuple(map(float, each.split())) for each in details(f"sync {key}")]
        assert max(sum(b <= began < e for b, e in spans) for began, _ in spans) <= 2
        assert details(f"post {key}") == [str(number) for number in range(12)]
    starts = sorted(map(float, details("call")))
    assert min(later - earlier for earlier, later in zip(starts, starts[10:], strict=False)) >= 1


@pytest.mark.only("postgresql")
def test_listen_wakes_a_worker_that_would_not_poll_for_an_hour(fleet):
    process = fleet.start(zmsched={"POLL_INTERVAL": 3600, "LEASE": 3600})
    process.says("Queues:")
    for _ in range(3):
        sent = [record.enqueue(str(time.time())) for _ in range(5)]
        assert [each.wait(30).state for each in sent] == ["done"] * 5
