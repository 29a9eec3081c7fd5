from django.db import migrations, models

from django_zmsched.models.schema import ExactCharField

from ._online import AddColumns, CreateTable


class Migration(migrations.Migration):
    """Adds a table and a nullable column, which replicas of release 1.1 do not notice."""

    atomic = False

    dependencies = [("django_zmsched", "0004_stamps_and_bulk_jobs")]

    operations = [
        AddColumns("Run", {"cause_json": models.JSONField(null=True)}),
        CreateTable(
            "Departure",
            [
                ("schedule", ExactCharField(max_length=401, primary_key=True, serialize=False)),
                ("replica", ExactCharField(max_length=100)),
                ("at", models.DateTimeField()),
                ("died", models.BooleanField()),
            ],
            options={"default_permissions": []},
        ),
    ]
