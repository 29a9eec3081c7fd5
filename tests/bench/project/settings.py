import os
from urllib.parse import urlsplit

SYSTEM = os.environ["BENCH_SYSTEM"]
CONTRIB = [
    f"django.contrib.{each}" for each in ("admin", "auth", "contenttypes", "messages", "sessions")
]
SYSTEM_APPS = {
    "zmsched": [*CONTRIB, "django_zmsched"],
    # The same apps, since its memory is compared with ours.
    "celery": CONTRIB,
    "procrastinate": ["procrastinate.contrib.django"],
    "django-q2": ["django_q"],
    "django-tasks-db": ["django_tasks_db"],
}


def database(url: str) -> dict[str, object]:
    parts = urlsplit(url)
    if parts.scheme == "sqlite":
        return {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": parts.path,
            "OPTIONS": {"init_command": "PRAGMA journal_mode=WAL", "timeout": 20},
        }
    backend = {"postgres": "postgresql", "mysql": "mysql"}[parts.scheme]
    return {
        "ENGINE": f"django.db.backends.{backend}",
        "NAME": parts.path.lstrip("/"),
        "USER": parts.username,
        "HOST": parts.hostname,
        "PORT": parts.port,
    }


SECRET_KEY = "only-for-benchmarks"
DEBUG = "BENCH_DEBUG" in os.environ
ALLOWED_HOSTS = ["testserver"]
TIME_ZONE = "UTC"
INSTALLED_APPS = [*SYSTEM_APPS.get(SYSTEM, []), "tests.bench.project"]
# With Django's default of 0, most peers would spend their time reconnecting after each job.
DATABASES = {"default": {**database(os.environ["BENCH_DATABASE"]), "CONN_MAX_AGE": None}}

if SYSTEM == "zmsched":
    ROOT_URLCONF = "tests.bench.project.urls"
    STATIC_URL = "/static/"
    MIDDLEWARE = [
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        "django.contrib.messages.middleware.MessageMiddleware",
    ]
    TEMPLATES = [
        {
            "BACKEND": "django.template.backends.django.DjangoTemplates",
            "APP_DIRS": True,
            "OPTIONS": {
                "context_processors": [
                    "django.template.context_processors.request",
                    "django.contrib.auth.context_processors.auth",
                    "django.contrib.messages.context_processors.messages",
                ]
            },
        }
    ]
    if module := os.environ.get("BENCH_MODULE"):
        ZMSCHED = {"MODULES": ["tasks", module]}
        if module == "encrypted":
            ZMSCHED["ENCRYPTION_KEYS"] = [f"{'bench' * 8}key="]
        if kept := int(os.environ.get("BENCH_RETENTION", "0")):
            ZMSCHED["RETENTION"] = {"finished": kept, "dead": kept}
elif SYSTEM == "procrastinate":
    PROCRASTINATE_AUTODISCOVER_MODULE_NAME = ""
    PROCRASTINATE_IMPORT_PATHS = ["tests.bench.systems.procrastinate"]
elif SYSTEM == "django-q2":
    Q_CLUSTER = {
        "orm": "default",
        "workers": 2,
        "bulk": 10,
        "queue_limit": 50,
        "recycle": 1_000_000,
        "save_limit": 0,
        "timeout": 30,
        "log_level": "WARNING",
    }
elif SYSTEM == "django-tasks-db":
    TASKS = {"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}}
