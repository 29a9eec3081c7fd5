from django.dispatch import Signal

__all__ = ["job_finished", "task_failed", "task_skipped"]

#: Sent with `job_id`, `name`, `state` and `reason`, once a job's end is stored.
job_finished = Signal()

#: Sent with `name`, `scheduled_for`, `job_id` and `error` when a run or an attempt fails.
task_failed = Signal()

#: Sent when a schedule skips runs, with a `Skipped` object as `skipped`, and with that object's
#: `name`, `scheduled_for`, `reason` and `count`.
task_skipped = Signal()
