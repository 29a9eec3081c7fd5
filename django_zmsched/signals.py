from django.dispatch import Signal

__all__ = ["task_failed", "task_skipped"]

#: Sent with `name`, `scheduled_for` and `error` when a run or an attempt fails.
task_failed = Signal()

#: Sent with `skipped`, and with its `name`, `scheduled_for`, `reason` and `count`.
task_skipped = Signal()
