from typing import Any

from django.db import migrations, models

from django_zmsched.models.schema import ExactCharField, PartialIndex

from ._online import AddColumns, AddIndexOnline, CreateTable, IndexStamps


def stamp() -> dict[str, Any]:
    return {"stamp": models.BigIntegerField(null=True, editable=False)}


class Migration(migrations.Migration):
    """Adds a table, nullable columns and indexes, which replicas of release 1.1 do not notice."""

    atomic = False

    dependencies = [("django_zmsched", "0003_branches_and_joins")]

    operations = [
        AddColumns(
            "Job",
            {
                **stamp(),
                "kept_until": models.DateTimeField(null=True),
                "bulk_group": ExactCharField(max_length=16, null=True),
                "bulk_size": models.IntegerField(null=True),
            },
        ),
        CreateTable(
            "Arrival",
            [
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("queue", ExactCharField(max_length=100)),
                ("name", ExactCharField(max_length=200)),
                ("priority", models.IntegerField()),
                ("at", models.DateTimeField()),
                ("first_id", models.UUIDField()),
                *stamp().items(),
            ],
            options={"default_permissions": []},
        ),
        AddColumns("InboxItem", {**stamp(), "allowance": models.IntegerField(null=True)}),
        AddColumns("AdmissionRequest", stamp()),
        AddColumns("Schedule", stamp()),
        AddIndexOnline(
            "Job",
            PartialIndex(
                name="zmsched_job_kept", fields=["kept_until"], where={"kept_until__isnull": False}
            ),
        ),
        AddIndexOnline(
            "InboxItem",
            PartialIndex(
                name="zmsched_inbox_event",
                fields=["job_id", "id"],
                where={"sent_at__isnull": False},
            ),
        ),
        AddIndexOnline(
            "Schedule",
            PartialIndex(
                name="zmsched_schedule_last", fields=["last_job_id"], where={"every__isnull": False}
            ),
        ),
        IndexStamps(
            "Job",
            "zmsched_job_stamp",
            models.Q(finished_at__isnull=True) | models.Q(awaited_at__isnull=False),
        ),
        IndexStamps("InboxItem", "zmsched_inbox_stamp", models.Q()),
        IndexStamps("Arrival", "zmsched_arrival_stamp", models.Q()),
        IndexStamps("AdmissionRequest", "zmsched_nudge_stamp", models.Q()),
        IndexStamps("Schedule", "zmsched_schedule_stamp", models.Q()),
    ]
