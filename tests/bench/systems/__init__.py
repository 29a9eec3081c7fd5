"""The systems compared. Each has an adapter in this package, imported only by its own trials."""

OURS = "zmsched"
RIVAL = "pgqueuer"

# Jobs in a backlog, for each handler that the system can run: a few seconds' work on two cores.
BACKLOGS = {
    OURS: {"noop": 50_000, "async_noop": 30_000, "insert": 4_000, "atomic_insert": 3_000},
    RIVAL: {"noop": 14_000, "async_noop": 25_000, "insert": 3_500},
    "celery": {"noop": 1_500, "insert": 1_000},
    "procrastinate": {"noop": 450, "async_noop": 600, "insert": 450},
    "django-q2": {"noop": 450, "insert": 450},
    "django-tasks-db": {"noop": 400, "async_noop": 300, "insert": 350},
}
