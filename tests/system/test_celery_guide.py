"""The examples of docs/celery.rst: one application does the same before and after its port."""

import re
from contextvars import copy_context
from datetime import timedelta

import pytest
from django.db import transaction

from django_zmsched import Scheduler, conf
from django_zmsched.testing import drain, enqueued
from docs.examples.shop import after, bridge, services
from tests.support.servers import Redis

pytestmark = pytest.mark.once

EXPECTED = ["acme: receipt for order 7", "acme: survey for order 7", "nobody: 10 sales"]

ON_CELERY = """
import django; django.setup()
from docs.examples.shop import before, services
before.app.send_task(before.app.conf.beat_schedule["nightly"]["task"])
services.tenant.set("acme")
before.order_placed(7, survey_after=0.1)
before.app.worker_main(["worker", "--pool=solo", "--queues=celery,mail", "--without-mingle"])
"""


@pytest.fixture
def shop(db, settings):
    settings.INSTALLED_APPS = ["django_zmsched", "docs.examples.shop"]
    settings.ZMSCHED = {
        "MODULES": ["after"],
        "MIDDLEWARE": ["docs.examples.shop.after.TenantMiddleware"],
    }


def test_the_application_on_celery(require, fleet):
    require(Redis.installed(), "redis-server")
    with Redis() as redis:
        urls = {"CELERY_BROKER_URL": redis.url, "CELERY_RESULT_BACKEND": redis.url}
        worker = fleet.manage(prelude=ON_CELERY, **urls)
        for line in EXPECTED:
            worker.says(line)
        assert sorted(re.findall(r"\] (\w+: .*(?:order 7|sales))", worker.output)) == EXPECTED


def test_the_application_after_its_port(shop, clock, caplog):
    def check_out():
        services.tenant.set("acme")
        after.order_placed(7)

    copy_context().run(check_out)
    assert [job.queue for job in enqueued()] == ["mail", "mail"]
    scheduler = Scheduler(leases=conf.lease_store())
    for step in (0, 3, 3597, timedelta(hours=14, minutes=30)):
        clock.advance(step)
        scheduler.tick()
        drain()
    scheduler.shutdown()

    assert [record.message for record in caplog.records if record.name == "shop"] == EXPECTED
    assert enqueued(after.send_receipt)[0].attempts == 2


def test_an_order_that_rolls_back_sends_nothing(shop):
    with transaction.atomic():
        after.order_placed(8)
        transaction.set_rollback(True)

    assert enqueued() == []


def test_a_message_that_is_delivered_twice_is_forwarded_once(shop):
    for task_id in ("first", "first", "second"):
        bridge.forward_survey.apply([7], task_id=task_id, throw=True)

    assert len(enqueued(after.send_survey)) == 2
