"""Finds which `beat_schedule` entries somebody has disabled in django-celery-beat.

That app copies each entry into a row, and a restart overwrites all of the row except `enabled`.
"""

from typing import Any

from django.apps import apps
from django.db import connections, router

#: `zmsched import-beat` adds this to a row's description. We then ignore the row's `enabled` flag.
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
