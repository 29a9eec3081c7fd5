from django.db import migrations, models

from django_zmsched.models.schema import AddIndexOnline, PartialIndex


class Migration(migrations.Migration):
    atomic = False

    dependencies = [("django_zmsched", "0002_tables")]

    operations = [
        AddIndexOnline(
            "Job",
            PartialIndex(
                name="zmsched_job_later_by_queue",
                fields=["queue", "priority", "next_attempt_at", "id"],
                where={"state": "pending", "stage": "later"},
            ),
        ),
        AddIndexOnline(
            "AdmissionRequest",
            models.Index(fields=["limit_name", "at", "id"], name="zmsched_nudge_limit"),
        ),
        AddIndexOnline(
            "Batch", PartialIndex(name="zmsched_batch_open", fields=["id"], where={"state": "open"})
        ),
        AddIndexOnline(
            "Job",
            PartialIndex(
                name="zmsched_job_awaited",
                fields=["awaited_at"],
                where={"awaited_at__isnull": False, "finished_at__isnull": False},
            ),
        ),
    ]
