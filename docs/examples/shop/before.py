from celery import Celery, chord, signals
from celery.schedules import crontab
from django.db import transaction
from django.utils import timezone

from . import services

app = Celery("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.conf.timezone = "Europe/Berlin"
app.conf.task_routes = {"shop.send_*": {"queue": "mail"}}
app.conf.beat_schedule = {
    "nightly": {"task": "shop.nightly", "schedule": crontab(hour=2, minute=30)},
}


@app.task(name="shop.send_receipt", autoretry_for=[ConnectionError], max_retries=4, retry_backoff=2)
def send_receipt(order_id):
    services.mail("receipt", order_id)


@app.task(name="shop.send_survey")
def send_survey(order_id):
    services.mail("survey", order_id)


def order_placed(order_id, survey_after=3600):
    transaction.on_commit(lambda: send_receipt.delay(order_id))
    transaction.on_commit(lambda: send_survey.apply_async([order_id], countdown=survey_after))


@app.task(name="shop.count_sales")
def count_sales(region, day):
    return services.count_sales(region, day)


@app.task(name="shop.report")
def report(counts):
    services.report(sum(counts))


@app.task(name="shop.nightly")
def nightly():
    day = timezone.localdate(timezone=app.timezone)
    chord(count_sales.s(region, day) for region in services.REGIONS)(report.s())


@signals.before_task_publish.connect
def send_tenant(headers, **kwargs):
    headers["tenant"] = services.tenant.get()


@signals.task_prerun.connect
def enter_tenant(task, **kwargs):
    services.tenant.set(task.request.get("tenant", "nobody"))
