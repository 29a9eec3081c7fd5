"""Defines the system checks. They make no query, so that they work before `migrate`."""

from collections.abc import Callable, Iterator
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from django.apps import apps
from django.conf import settings as django_settings
from django.core.checks import CheckMessage, Error, Warning
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, router

from . import conf, encryption
from .common import values
from .declare import jobspec, middleware, registry, undiscovered
from .declare.schedulespec import ScheduleSpec
from .execution.runners.isolated import platforms
from .models import Job
from .store import db, vendors
from .triggers import dialect


def check_project(**kwargs: Any) -> list[CheckMessage]:
    found = registry.discover()
    return [
        *(Error(problem, id="zmsched.E001") for problem in found.problems),
        *(Error(problem, id="zmsched.E002") for problem in registry.setting_problems()),
        *(Warning(*miss, id="zmsched.W007") for miss in undiscovered.find(found)),
        *(Warning(each, id="zmsched.W013") for each in found.warnings),
        *_dotted_paths(),
        *_lack_of_keys(found),
        *_unlikely_settings(),
        *_idle_routes(found),
        *_database(),
        *(Warning(each, id="zmsched.W010") for each in platforms.lacks(found.jobs)),
        *(warning for spec in found.schedules.values() for warning in _surprises(spec)),
    ]


def check_deployment(**kwargs: Any) -> list[CheckMessage]:
    if not conf.settings().eager:
        return []
    return [
        Warning(
            "ZMSCHED: EAGER is on, so jobs run inside the request that enqueues them.",
            hint="It is meant for tests and development.",
            id="zmsched.W011",
        )
    ]


def _dotted_paths() -> Iterator[CheckMessage]:
    builders: list[Callable[[], object]] = [middleware.hooks, conf.lease_store]
    builders += [partial(conf.transport, name) for name in conf.settings().queues]
    for build in builders:
        try:
            build()
        except ImproperlyConfigured as error:
            yield Error(str(error), id="zmsched.E002")


def _lack_of_keys(found: registry.Registry) -> Iterator[CheckMessage]:
    names = sorted({spec.name for spec in found.jobs.values() if spec.encrypted})
    if not encryption.fingerprints():
        for name in ["ZMSCHED: JOB_DEFAULTS"] if jobspec.is_encrypted_by_default() else names:
            yield Error(
                f"{name}: {encryption.NEEDS_KEY}.",
                hint="Make one with cryptography.fernet.Fernet.generate_key(), and back it up.",
                id="zmsched.E007",
            )


def _unlikely_settings() -> Iterator[CheckMessage]:
    settings = conf.settings()
    for entry in settings.modules:
        if entry != "tasks" and not registry.module_paths(entry):
            yield Warning(f"ZMSCHED: MODULES has {entry!r}, which no app has.", id="zmsched.W005")
    if isinstance(settings.listen, str) and settings.listen not in connections:
        problem = values.unknown("database", settings.listen, list(connections))
        yield Error(f"ZMSCHED: LISTEN: {problem}", id="zmsched.E002")
    if any(app.startswith("django_zmsched") for app in getattr(django_settings, "TENANT_APPS", ())):
        yield Warning(
            "django_zmsched is in TENANT_APPS, so a job that a tenant enqueues goes into that "
            "tenant's own table, which no replica reads.",
            hint="List it in SHARED_APPS alone. A job still runs in its tenant's schema.",
            id="zmsched.W009",
        )
    for kind, kept in vars(settings.retention).items():
        if timedelta() < kept < timedelta(hours=1):
            yield Warning(
                f"ZMSCHED: RETENTION[{kind!r}] is {kept.total_seconds():g} seconds.",
                hint="A number counts seconds. For days, say timedelta(days=...).",
                id="zmsched.W006",
            )


def _idle_routes(found: registry.Registry) -> Iterator[CheckMessage]:
    for pattern in conf.settings().routes:
        if not any(fnmatchcase(spec.name, pattern) for spec in found.jobs.values()):
            yield Warning(
                f"ZMSCHED: ROUTES has {pattern!r}, which matches the name of no job"
                + (values.suggestion(pattern, found.jobs) or "."),
                id="zmsched.W012",
            )


def _database() -> Iterator[CheckMessage]:
    ours = apps.get_app_config("django_zmsched").get_models()
    alias = router.db_for_write(Job)
    connection = connections[alias]
    configured = connection.settings_dict
    if len(aliases := {router.db_for_write(model) for model in ours}) > 1:
        yield Error(
            f"The routers send django_zmsched's writes to {', '.join(sorted(aliases))}.",
            hint="Route by app_label: one transaction has to span its tables.",
            id="zmsched.E003",
        )
    elif not router.allow_migrate_model(alias, Job):
        yield Error(
            f"The routers send django_zmsched's writes to {alias!r}, but not its migrations.",
            hint="Have allow_migrate() agree with db_for_write().",
            id="zmsched.E003",
        )
    vendor = vendors.if_supported(connection)
    if problem := vendors.driver_problem(connection):
        yield Error(problem, id="zmsched.E004")
    elif vendor is None:
        yield Error(
            f"Database {alias!r} is {connection.display_name}, "
            "which django_zmsched does not support.",
            hint="Route the app to PostgreSQL, MySQL, MariaDB or SQLite.",
            id="zmsched.E004",
        )
    if not configured["AUTOCOMMIT"]:
        yield Error(
            f"Database {alias!r} has AUTOCOMMIT off, so no claim or heartbeat would be committed.",
            hint="Remove AUTOCOMMIT, and use ATOMIC_REQUESTS or transaction.atomic().",
            id="zmsched.E005",
        )
    if problem := db.zone_problem(connection):
        yield Error(problem, id="zmsched.E006")
    if vendor and vendor.defers_write_lock(connection) and configured["ATOMIC_REQUESTS"]:
        yield Warning(
            f"With ATOMIC_REQUESTS on SQLite ({alias!r}), a request that reads and then writes "
            "fails with 'database is locked' whenever a replica writes in between.",
            hint="Set OPTIONS['transaction_mode'] to 'IMMEDIATE'.",
            id="zmsched.W004",
        )
    if pool := configured["OPTIONS"].get("pool"):
        sizes = pool if isinstance(pool, dict) else {}
        size, slots = sizes.get("max_size") or sizes.get("min_size", 4), conf.settings().concurrency
        if size < slots:
            yield Warning(
                f"The pool of {alias!r} has {size} connections for {slots} job slots, so jobs "
                "will wait for one another, and fail if the pool's timeout passes.",
                hint=f"Set OPTIONS['pool'] to {{'max_size': {slots}}} or more, "
                "or lower ZMSCHED['CONCURRENCY'].",
                id="zmsched.W003",
            )


def _surprises(spec: ScheduleSpec) -> Iterator[CheckMessage]:
    if spec.definition.rrule:
        yield from _zone_left_out(spec, spec.definition.rrule)
    if not spec.definition.cron:
        return
    expression = dialect.parse(spec.definition.cron)
    for surprise in expression.uneven_steps():
        yield Warning(
            f"{spec.name}: {spec.definition.cron!r}: {surprise}",
            hint="For an even pace use @interval, or else list the values that you mean.",
            id="zmsched.W008",
        )
    if expression.restricts_both_days and not expression.says_both:
        starred = any(expression.fields[each].startswith("*") for each in (3, 5))
        rule = "both match, since one starts with *" if starred else "either one matches"
        yield Warning(
            f"{spec.name}: {spec.definition.cron!r} restricts both the day of the month and the "
            f"day of the week, and fires when {rule}.",
            hint="That is crontab's rule; Celery always wants both. For both, write +FRI, and "
            "for 'the third Friday', FRI#3.",
            id="zmsched.W001",
        )
    if len(expression.hours) < 24 or expression.fields[3:] != ("*", "*", "*"):
        yield from _zone_left_out(spec, spec.definition.cron)


def _zone_left_out(spec: ScheduleSpec, expression: str) -> Iterator[CheckMessage]:
    local = django_settings.TIME_ZONE
    if not spec.zone_given and local not in ("UTC", "Etc/UTC"):
        yield Warning(
            f"{spec.name}: {expression!r} has no time_zone, so it is read in UTC, "
            f"and not in TIME_ZONE ({local}).",
            hint=f"Say time_zone={local!r}, or time_zone='UTC'.",
            id="zmsched.W002",
        )
