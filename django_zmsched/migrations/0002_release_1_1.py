from django.db import migrations, models

from django_zmsched.models.schema import ExactCharField, PartialIndex, UnicodeTextField

from ._online import AddColumns, AddIndexOnline, CreateTable

ID = {"auto_created": True, "primary_key": True, "serialize": False, "verbose_name": "ID"}


class Migration(migrations.Migration):
    """Adds tables, indexes and nullable columns, which replicas of release 1.0 do not notice."""

    atomic = False

    dependencies = [("django_zmsched", "0001_initial")]

    operations = [
        # The model gets a plainer name, and its table keeps the one that it has.
        migrations.AlterModelTable("Nudge", "django_zmsched_nudge"),
        migrations.RenameModel("Nudge", "AdmissionRequest"),
        AddColumns(
            "Job",
            {
                "claim_id": models.BigIntegerField(null=True),
                "revoked_claim_id": models.BigIntegerField(null=True),
                "alone_token": models.IntegerField(null=True),
                "timed_out_token": models.IntegerField(null=True),
                "published_for": models.DateTimeField(null=True),
                "lost_messages": models.IntegerField(null=True),
                "failed_publishes": models.IntegerField(null=True),
                "detail_json": UnicodeTextField(null=True),
                "checkpoints": models.IntegerField(null=True),
                "waits_for": ExactCharField(max_length=210, null=True),
                "awaited_at": models.DateTimeField(null=True),
                "error_text": UnicodeTextField(null=True),
            },
        ),
        AddColumns(
            "Batch",
            {
                "name": ExactCharField("name", max_length=200, null=True),
                "dead": models.IntegerField(null=True),
                "cancelled": models.IntegerField(null=True),
            },
        ),
        AddColumns(
            "Run",
            {
                "remark": models.CharField(max_length=16, null=True),
            },
        ),
        AddColumns(
            "Schedule",
            {
                "owed": models.JSONField(null=True),
                "run_requested_at": models.DateTimeField(null=True),
            },
        ),
        CreateTable(
            name="Memo",
            fields=[
                ("key", ExactCharField(max_length=64, primary_key=True, serialize=False)),
                ("at", models.DateTimeField()),
                ("text", UnicodeTextField(null=True)),
            ],
            options={"default_permissions": []},
        ),
        CreateTable(
            name="TaskState",
            fields=[
                ("digest", ExactCharField(max_length=40, primary_key=True, serialize=False)),
                ("at", models.DateTimeField()),
                ("job_id", models.UUIDField(null=True)),
                ("stands", models.BooleanField(default=False)),
                ("chord_digest", ExactCharField(max_length=40, null=True)),
                ("text", UnicodeTextField()),
            ],
            options={
                "default_permissions": [],
                "indexes": [models.Index(fields=["at"], name="zmsched_task_state_at")],
            },
        ),
        CreateTable(
            name="NameSample",
            fields=[
                ("id", models.BigAutoField(**ID)),
                ("seconds", models.IntegerField()),
                ("start", models.DateTimeField()),
                ("name", ExactCharField(max_length=200)),
                ("done", models.IntegerField(default=0)),
                ("failed", models.IntegerField(default=0)),
                ("run_times", models.JSONField(default=dict)),
                ("error_type", ExactCharField(default="", max_length=200)),
                ("error_at", models.DateTimeField(null=True)),
                ("error_job_id", models.UUIDField(null=True)),
            ],
            options={
                "default_permissions": [],
                "constraints": [
                    models.UniqueConstraint(
                        fields=("seconds", "start", "name"), name="zmsched_name_sample"
                    )
                ],
            },
        ),
        CreateTable(
            name="Step",
            fields=[
                ("id", models.BigAutoField(**ID)),
                ("job_id", models.UUIDField()),
                ("name", ExactCharField(max_length=200)),
                ("use", models.IntegerField()),
                ("kind", ExactCharField(max_length=10)),
                ("started_at", models.DateTimeField()),
                ("until", models.DateTimeField(null=True)),
                ("finished_at", models.DateTimeField(null=True)),
                ("result_json", UnicodeTextField(null=True)),
                ("error_type", UnicodeTextField(null=True)),
                ("error_text", UnicodeTextField(null=True)),
                ("fatal", models.BooleanField(null=True)),
            ],
            options={
                "default_permissions": [],
                "constraints": [
                    models.UniqueConstraint(
                        fields=("job_id", "name", "use"), name="zmsched_step_call"
                    )
                ],
            },
        ),
        CreateTable(
            name="InboxItem",
            fields=[
                ("id", models.BigAutoField(**ID)),
                ("job_id", models.UUIDField()),
                ("name", ExactCharField(max_length=200)),
                ("state", ExactCharField(max_length=10)),
                ("value_json", UnicodeTextField(null=True)),
                ("notice_at", models.DateTimeField(null=True)),
                ("sent_at", models.DateTimeField(null=True)),
                ("key_digest", ExactCharField(max_length=40, null=True)),
                ("use", models.IntegerField(null=True)),
                ("child_id", models.UUIDField(null=True)),
                ("owned", models.BooleanField(null=True)),
                ("error_type", UnicodeTextField(null=True)),
                ("error_text", UnicodeTextField(null=True)),
            ],
            options={
                "default_permissions": [],
                "indexes": [
                    models.Index(
                        fields=["job_id", "state", "name", "id"], name="zmsched_inbox_job"
                    ),
                    PartialIndex(
                        name="zmsched_inbox_child",
                        fields=["child_id"],
                        where={"child_id__isnull": False},
                    ),
                    PartialIndex(
                        name="zmsched_inbox_notice",
                        fields=["notice_at"],
                        where={"notice_at__isnull": False},
                    ),
                    PartialIndex(
                        name="zmsched_inbox_key",
                        fields=["job_id", "key_digest"],
                        where={"key_digest__isnull": False},
                        unique=True,
                    ),
                ],
            },
        ),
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
