"""Reads which of the code's beat entries somebody has turned off in django-celery-beat.

Beat copies each entry into a row, and of that row it keeps only `enabled` through a restart.
"""

from typing import Any

from django.apps import apps
from django.db import connections, router

#: `import-beat` adds this to the description of an entry's row, whose `enabled` is then ignored.
MARK = "django-zmsched fires this entry now."


def model(name: str = "PeriodicTask") -> Any:
    return apps.get_app_config("django_celery_beat").get_model(name)


def is_turned_off(entry_name: str) -> bool:
    if not apps.is_installed("django_celery_beat"):
        return False
    alias = router.db_for_write(rows := model())
    if rows._meta.db_table not in connections[alias].introspection.table_names():
        return False
    disabled = rows.objects.using(alias).filter(name=entry_name, enabled=False)
    return bool(disabled.exclude(description__contains=MARK).exists())
