"""Sorts Celery's settings and task options by whether they still apply. A test covers them all."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from celery import Celery, Task

from . import internals, packing, pools

_words = str.split

#: These settings still apply, since Celery's own code or ours reads them.
HONOURED = _words("""
    accept_content enable_utc imports include timezone security_* beat_schedule
    beat_cron_starting_deadline result_* cache_* arangodb_* azureblockblob_* cassandra_*
    cosmosdbsql_* couchbase_* database_* elasticsearch_* gcs_* mongodb_* redis_* s3_*
    task_acks_late task_reject_on_worker_lost task_time_limit task_soft_time_limit
    task_always_eager task_eager_propagates task_store_eager_result task_annotations
    task_ignore_result task_store_errors_even_if_ignored task_track_started
    task_remote_tracebacks task_serializer task_repr_maxlevels
    task_allow_error_cb_on_chord_header task_queues task_routes task_create_missing_*
    task_default_queue task_default_exchange* task_default_routing_key task_default_priority
    task_inherit_parent_priority task_default_rate_limit worker_disable_rate_limits
    worker_deduplicate_successful_tasks worker_pool worker_concurrency
    worker_max_tasks_per_child worker_max_memory_per_child
""")
#: These have no effect here but need no warning: they tune a broker or Celery's own processes.
MEANINGLESS = _words("""
    broker_* control_* event_* beat_max_loop_interval beat_schedule_filename beat_sync_every
    beat_*remote_control* task_compression task_default_delivery_mode task_default_queue_type
    task_publish_retry* task_queue_max_priority worker_detect_quorum_queues
    worker_enable_remote_control worker_cancel_long_running_tasks_on_connection_loss
    worker_*prefetch* worker_eta_task_limit worker_lost_wait worker_proc_alive_timeout
    worker_pool_putlocks worker_pool_restarts worker_pool_start_method worker_state_db
    worker_timer_precision worker_hijack_root_logger worker_redirect_stdouts
""")

_NO_EVENTS = "there are no events, and so no Flower; use the admin"
_OWN_LOGGING = "logging is set up by Django's LOGGING alone"
_OWN_WORKER = "only Celery's worker uses that class"
_SHUTDOWN = "a shutdown waits for a task without acks_late, and for GRACE for any other"
#: Unsupported settings. `manage.py check` warns, with the reason given, if one has been changed.
NAMED = {
    "task_protocol": "it must be 2, or sending an adopted task raises",
    "task_send_sent_event": _NO_EVENTS,
    "worker_send_task_events": _NO_EVENTS,
    "worker_*log_*": _OWN_LOGGING,
    "worker_redirect_stdouts_level": _OWN_LOGGING,
    "worker_agent": _OWN_WORKER,
    "worker_autoscaler": _OWN_WORKER,
    "worker_consumer": _OWN_WORKER,
    "worker_timer": _OWN_WORKER,
    "worker_direct": "a replica has no queue of its own; give it one with --queues",
    "worker_*soft_shutdown*": _SHUTDOWN,
    "beat_scheduler": "no replica fires the entries that this scheduler keeps itself",
}
#: These unsupported settings are only defaults for task options. So `manage.py check` warns about
#: each task that has the option, and not about the setting.
NAMED_BY_TASK = ["task_acks_on_*", "task_retry_on_worker_lost"]

_ACKS = ("acks_on_failure_or_timeout", "acks_on_failure", "acks_on_timeout")
_CLASSES = ("Request", "Strategy")
NAMED_OPTIONS = [*_ACKS, *_CLASSES, "retry_on_worker_lost"]

_KNOWN_SCHEDULERS = ("django", "django_celery_beat.", "celery.beat")
_COUNTS = ("worker_concurrency", "worker_max_tasks_per_child", "worker_max_memory_per_child")


def matches(name: str, patterns: Any) -> list[str]:
    return [each for each in patterns if fnmatchcase(name, each)]


def unhonoured(app: Celery, *, keeps_results: bool) -> Iterator[str]:
    """Yield a warning for each Celery setting that the app has changed but that we ignore."""
    conf = app.conf
    for name, default in internals.default_settings().items():
        if conf[name] == default or matches(name, [*HONOURED, *MEANINGLESS, *NAMED_BY_TASK]):
            continue
        if name != "beat_scheduler" or not str(conf[name]).startswith(_KNOWN_SCHEDULERS):
            reasons = [NAMED[each] for each in matches(name, NAMED)]
            yield _ignored(name, *reasons or ["it is newer than this release of django-zmsched"])
    if keeps_results and conf.result_expires != internals.default_settings()["result_expires"]:
        yield _ignored("result_expires", "without a backend, results are kept for RETENTION")
    if str(conf.result_backend).startswith("rpc"):
        yield "Celery's rpc:// results go through a broker. Remove result_backend; none is needed."
    if pools.kind(app) is None:
        yield _ignored("worker_pool", "tasks run in processes, as with prefork")
    for name in _COUNTS:
        if conf[name] not in (None, "", 0, "0") and not pools.count(conf[name]):
            yield _ignored(name, f"{conf[name]!r} is not a whole number above 0")


def _ignored(name: str, why: str) -> str:
    return f"Celery's {name} is not honoured: {why}."


def unhonoured_options(task: Any) -> Iterator[str]:
    """Yield a warning for each of the task's options that we cannot honour.

    Each warning is the rest of a sentence that the caller begins with the task's name.
    """
    accepted = task.app.conf.accept_content
    if task.serializer != "json" and not packing.is_accepted(task.serializer, accepted):
        yield f"has the serializer {task.serializer!r}, and cannot run: accept_content lacks it"
    for option in _CLASSES:
        if getattr(task, option) != getattr(Task, option):
            yield f"has a {option} of its own, which only Celery's worker uses"
    if off := [each for each in _ACKS if task.acks_late and getattr(task, each, None) is False]:
        yield f"has {off[0]} off, but is dead if it fails, and not sent again"
    if getattr(task, "retry_on_worker_lost", False):
        yield (
            "has retry_on_worker_lost, but runs again after its process has died only with "
            "acks_late and reject_on_worker_lost"
        )
