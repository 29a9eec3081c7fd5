from django.db import migrations, models

from django_zmsched.models.schema import ExactCharField, PartialIndex, UnicodeTextField

from ._online import AddColumns, AddIndexOnline, CreateTable, IndexStamps


class Migration(migrations.Migration):
    """Adds tables, nullable columns and indexes, which replicas of release 1.1 do not notice."""

    atomic = False
    dependencies = [("django_zmsched", "0005_causes_and_departures")]

    operations = [
        AddColumns(
            "Job",
            {
                "debounce_key": UnicodeTextField(null=True, verbose_name="debounce key"),
                "fair_key": ExactCharField(max_length=100, null=True, verbose_name="fair key"),
                "limit_keys_json": UnicodeTextField(null=True),
                "blocked_by": ExactCharField(max_length=200, null=True),
                "blocked_at": models.DateTimeField(null=True),
            },
        ),
        AddColumns(
            "LimitKey",
            {
                "resized": models.CharField(max_length=200, null=True),
                "sharing": ExactCharField(max_length=5, null=True),
                "needs": models.JSONField(null=True),
                "passes_on": models.BooleanField(null=True),
            },
        ),
        migrations.AlterModelOptions(
            "LimitKey",
            {
                "default_permissions": ["view", "change"],
                "verbose_name": "limit",
                "verbose_name_plural": "limits",
            },
        ),
        CreateTable(
            "LimitSize",
            [
                ("key", ExactCharField(max_length=200, primary_key=True, serialize=False)),
                ("running", models.IntegerField(null=True)),
                ("rate", models.CharField(max_length=30, null=True)),
                ("set_at", models.DateTimeField()),
                ("set_by", UnicodeTextField()),
            ],
            options={"default_permissions": []},
        ),
        CreateTable(
            "LimitUser",
            [
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("limit_key", ExactCharField(max_length=200)),
                ("line", ExactCharField(max_length=200)),
                ("at", models.DateTimeField()),
                ("stamp", models.BigIntegerField(null=True, editable=False)),
            ],
            options={
                "default_permissions": [],
                "indexes": [models.Index(fields=["limit_key", "at"], name="zmsched_limituser_key")],
            },
        ),
        AddIndexOnline(
            "Job",
            PartialIndex(
                name="zmsched_job_turn",
                fields=["queue", "name", "-priority", "fair_key", "next_attempt_at", "id"],
                where={"state": "pending", "stage": "turn"},
            ),
        ),
        AddIndexOnline(
            "Job",
            PartialIndex(
                name="zmsched_job_blocked",
                fields=["blocked_by", "-priority", "blocked_at", "id"],
                where={"state": "pending", "stage": "held", "blocked_by__isnull": False},
            ),
        ),
        IndexStamps("LimitUser", "zmsched_limituser_stamp", models.Q()),
    ]
