from django.db import migrations, models

from django_zmsched.models.schema import ExactCharField, PartialIndex

from ._online import AddColumns, AddIndexOnline, IndexStamps


def stamp() -> dict[str, object]:
    return {"stamp": models.BigIntegerField(null=True, editable=False)}


class Migration(migrations.Migration):
    """Adds nullable columns and indexes of them, which replicas of release 1.1 do not notice."""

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
        IndexStamps(
            "Job",
            "zmsched_job_stamp",
            models.Q(finished_at__isnull=True) | models.Q(awaited_at__isnull=False),
        ),
        IndexStamps("InboxItem", "zmsched_inbox_stamp", models.Q(notice_at__isnull=False)),
        IndexStamps("AdmissionRequest", "zmsched_nudge_stamp", models.Q()),
        IndexStamps("Schedule", "zmsched_schedule_stamp", models.Q()),
    ]
