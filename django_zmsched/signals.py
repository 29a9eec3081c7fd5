from django.dispatch import Signal

__all__ = ["job_finished", "task_failed", "task_skipped"]

#: Sent with `job_id`, `name`, `state` and `reason`, once a job's end is stored.
job_finished = Signal()

#: Sent with `name`, `scheduled_for`, `job_id` and `error` when a run or an attempt fails.
task_failed = Signal()

#: Sent with `skipped`, and with its `name`, `scheduled_for`, `reason` and `count`.
task_skipped = Signal()
