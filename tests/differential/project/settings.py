from tests.differential.sessions import SESSIONS

from .setup import DATABASE, FOLDER, REDIS, SESSION, SIDE

SECRET_KEY, USE_TZ, TIME_ZONE = "not a secret", True, "Asia/Kolkata"
INSTALLED_APPS = ["django_zmsched", "django_structlog", "tests.differential.project"]
ROOT_URLCONF = "tests.differential.project.urls"
DATABASES = {"default": DATABASE}
ZMSCHED = {"GRACE": 0.2, "POLL_INTERVAL": 0.1}
DJANGO_STRUCTLOG_CELERY_ENABLED = True

CELERY_BROKER_URL = REDIS if SIDE == "celery" else f"redis+socket://{FOLDER}/no-broker.sock"
CELERY_RESULT_BACKEND = None if SIDE == "bare" else REDIS
CELERY_TIMEZONE = TIME_ZONE
CELERY_ACCEPT_CONTENT = ["json", "pickle", "application/x-reversed"]
CELERY_WORKER_CONCURRENCY = 2
CELERY_WORKER_LOST_WAIT = 0.5
CELERY_BEAT_SCHEDULE_FILENAME = str(FOLDER / "beat")
globals().update({f"CELERY_{name.upper()}": value for name, value in SESSIONS[SESSION].items()})
