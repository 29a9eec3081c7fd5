"""Loads a fixture of `tests/stored` into the tables of its own release, and migrates on."""

import json
from pathlib import Path

from django.core.management import call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor


def load(migration):
    target = [("django_zmsched", migration)]
    MigrationExecutor(connection).migrate([("django_zmsched", None)])
    apps = MigrationExecutor(connection).migrate(target).apps
    fixture = Path(__file__).parents[1] / "stored" / f"{migration}.json"
    for name, rows in json.loads(fixture.read_text(encoding="utf-8")).items():
        model = apps.get_model("django_zmsched", name)
        for row in rows:
            model.objects.create(
                **{k: model._meta.get_field(k).to_python(v) for k, v in row.items()}
            )
    call_command("migrate", "django_zmsched", verbosity=0)
