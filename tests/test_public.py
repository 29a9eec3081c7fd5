"""The public surface. A release may add to it, and never takes from it."""

import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest
from django.core.management import load_command_class
from django.urls import reverse

import django_zmsched
from django_zmsched import conf, models
from django_zmsched.declare import bulk, jobspec, prepared, schedulespec

REFERENCE = (Path(__file__).parents[1] / "docs/api.rst").read_text(encoding="utf-8")
NAMES = {
    "": """Aborted Clock CronTrigger DatabaseLeaseStore Exponential Failed Fixed GiveUp
        InvalidOption InvalidPayload InvalidSchedule JobContext JobFunction LeaseLost LeaseStore
        Limit Message Prepared RRuleTrigger Retry Runtime ScheduleContext Scheduler Skipped Snooze
        Transport Worker abatch aenqueue_many batch bulk_job cron current_context enqueue
        enqueue_many interval job rrule""",
    ".admin": "register",
    ".backend": "ZmschedBackend",
    ".contrib.celery": "CeleryTransport adopt register",
    ".contrib.correlation": "CorrelationIdFilter RequestIdMiddleware correlate",
    ".contrib.opentelemetry": "OpenTelemetryMiddleware",
    ".contrib.sentry": "SentryMiddleware",
    ".contrib.tenants": "TenantMiddleware",
    ".models": "Batch Job Lease Run Schedule",
    ".signals": "job_finished task_failed task_skipped",
    ".testing": "FakeClock drain enqueued",
}
MEMBERS = {
    "CronTrigger": "next_after",
    "RRuleTrigger": "next_after",
    "JobContext": """acall agather aon_cancel areceive areceive_any asleep astep attempt batch call
        correlation_id dedupe_key due_at enqueued_at gather idempotency_key items job_id
        last_attempt mark_done metadata name on_cancel payload progress receive receive_any
        scheduled_for signal sleep step""",
    "JobFunction": """acancel aenqueue afind amove aschedule asend aunschedule cancel enqueue find
        move name prepare schedule send unschedule using""",
    "Limit": "key ordered rate running set unset",
    "Runtime": "shutdown start",
    "Scheduler": "shutdown start tick",
    "Worker": "run_once shutdown start",
}
PARAMETERS = {
    "CronTrigger": "expression time_zone",
    "Exponential": "base cap",
    "Limit": "name key running rate ordered",
    "Message": "job_id token name queue correlation_id",
    "RRuleTrigger": "rule starts_at time_zone",
    "Runtime": "schedulers workers grace",
    "Scheduler": "tasks clock leases lease grace on_error on_skipped",
    "Skipped": "name scheduled_for reason count",
    "Worker": "tasks clock lease grace concurrency queues on_error",
    "batch": "jobs then on_failure",
    "enqueue": "name payload options",
}
ATTRIBUTES = {
    "Batch": "id total state jobs",
    "Job": """id name queue priority state reason attempts enqueued_at due_at next_attempt_at
        started_at finished_at dedupe_key coalesce_key correlation_id error payload metadata result
        progress history created wait cancel replay steps send asend error_type error_message
        progress_detail debounce_key fair_key acancel areplay async_wait""",
    "Lease": "key holder expires_at",
    "Run": "name scheduled_for count started_at finished_at job_id error outcome",
    "Schedule": "name cron every rrule time_zone starts_at ends_at next_at paused ended",
}


@pytest.mark.parametrize("module", NAMES)
def test_names(module):
    found = import_module(f"django_zmsched{module}")
    assert sorted(found.__all__) == NAMES[module].split()
    assert all(
        getattr(found, name) and re.search(rf"\b{name}\b", REFERENCE) for name in found.__all__
    )


@pytest.mark.parametrize("name", MEMBERS)
def test_members(name):
    public = [each for each in dir(getattr(django_zmsched, name)) if not each.startswith("_")]
    assert public == MEMBERS[name].split()


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters(name):
    signature = inspect.signature(getattr(django_zmsched, name))
    assert list(signature.parameters) == PARAMETERS[name].split()


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_models(name):
    model = getattr(models, name)
    assert model._meta.db_table == f"django_zmsched_{name.lower()}"
    assert [each for each in ATTRIBUTES[name].split() if not hasattr(model, each)] == []


@pytest.mark.parametrize(
    ("readers", "expected"),
    [
        (
            conf._READERS,
            """LEASE GRACE CONCURRENCY POLL_INTERVAL RESUME_AFTER MODULES LEASE_STORE MIDDLEWARE
            LISTEN JOB_DEFAULTS RETENTION QUEUES ROUTES EAGER ENCRYPTION_KEYS""",
        ),
        (
            jobspec._READERS,
            """name aliases queue priority attempts backoff retry_on timeout atomic dedupe_for
            on_failure limit isolated kill_after max_memory rerun throws expires keep fair_by
            encrypted""",
        ),
        (bulk.READERS, "size wait group_by"),
        (
            schedulespec.DEFINING | schedulespec._RUNNING,
            """cron every runs name aliases time_zone timeout tolerance catch_up jitter atomic
            enabled payload expires rrule starts_at ends_at overlap queue priority""",
        ),
        (
            prepared._READERS,
            """dedupe_key coalesce_key due_at delay expires replace queue priority attempts timeout
            correlation_id metadata debounce_key max_delay fair_key""",
        ),
    ],
    ids=["settings", "job", "bulk", "schedule", "using"],
)
def test_options(readers, expected):
    assert set(readers) == set(expected.split())


def test_commands():
    def usage(name):
        return load_command_class("django_zmsched", name).create_parser("", name).format_help()

    flags = """queues concurrency processes no-schedules no-jobs burst max-seconds max-jobs
        max-memory http reload"""
    subcommands = """status health schedules next leases release limits set-limit unset-limit jobs
        names explain enqueue send run cancel move replay pause resume prune rekey import-beat"""
    assert re.findall(r"\[--([\w-]+)", usage("runscheduler"))[:11] == flags.split()
    assert re.findall(r"^    ([\w-]+)  ", usage("zmsched"), re.MULTILINE) == subcommands.split()


@pytest.mark.parametrize("model", ["job", "schedule", "run", "lease", "batch", "limitkey"])
def test_admin_routes(model):
    assert reverse(f"admin:django_zmsched_{model}_changelist") == f"/admin/django_zmsched/{model}/"
