"""The configurations under which a worker is started. Each has scenarios of its own."""

from kombu import Exchange, Queue

_FEEDS = Exchange("feeds", "topic")
SESSIONS = {
    "tasks": {
        "task_queues": [Queue("celery"), Queue("mail"), Queue("feeds", _FEEDS, "feed.import")],
    },
    "endings": {},
    "single": {"worker_concurrency": 1},
    "recycled": {"worker_concurrency": 1, "worker_max_tasks_per_child": 2},
    "hungry": {"worker_concurrency": 1, "worker_max_memory_per_child": 300_000},
    "threads": {"worker_pool": "threads"},
    "packed": {"task_serializer": "reversed", "result_serializer": "pickle"},
    "shutdown": {},
    "beat": {},
}
