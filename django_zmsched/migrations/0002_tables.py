from django.db import migrations, models

from django_zmsched.models.schema import ExactCharField, PartialIndex, UnicodeTextField

ID = {"auto_created": True, "primary_key": True, "serialize": False, "verbose_name": "ID"}


class Migration(migrations.Migration):
    """Only tables and nullable columns are added, which replicas of release 1.0 do not notice."""

    dependencies = [("django_zmsched", "0001_initial")]

    operations = [
        # The model gets a plainer name, and its table keeps the one that it has.
        migrations.AlterModelTable("Nudge", "django_zmsched_nudge"),
        migrations.RenameModel("Nudge", "AdmissionRequest"),
        migrations.AddField("Job", "claim_id", models.BigIntegerField(null=True)),
        migrations.AddField("Job", "revoked_claim_id", models.BigIntegerField(null=True)),
        migrations.AddField("Job", "alone_token", models.IntegerField(null=True)),
        migrations.AddField("Job", "timed_out_token", models.IntegerField(null=True)),
        migrations.AddField("Job", "published_for", models.DateTimeField(null=True)),
        migrations.AddField("Job", "lost_messages", models.IntegerField(null=True)),
        migrations.AddField("Job", "failed_publishes", models.IntegerField(null=True)),
        migrations.AddField("Job", "detail_json", UnicodeTextField(null=True)),
        migrations.AddField("Batch", "name", ExactCharField("name", max_length=200, null=True)),
        migrations.AddField("Batch", "dead", models.IntegerField(null=True)),
        migrations.AddField("Batch", "cancelled", models.IntegerField(null=True)),
        migrations.AddField("Run", "remark", models.CharField(max_length=16, null=True)),
        migrations.AddField("Schedule", "owed", models.JSONField(null=True)),
        migrations.AddField("Schedule", "run_requested_at", models.DateTimeField(null=True)),
        migrations.CreateModel(
            name="Memo",
            fields=[
                ("key", ExactCharField(max_length=64, primary_key=True, serialize=False)),
                ("at", models.DateTimeField()),
                ("text", UnicodeTextField(null=True)),
            ],
            options={"default_permissions": []},
        ),
        migrations.CreateModel(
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
        migrations.CreateModel(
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
        migrations.AddField("Job", "checkpoints", models.IntegerField(null=True)),
        migrations.AddField("Job", "waits_for", ExactCharField(max_length=210, null=True)),
        migrations.AddField("Job", "awaited_at", models.DateTimeField(null=True)),
        migrations.AddField("Job", "error_text", UnicodeTextField(null=True)),
        migrations.CreateModel(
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
        migrations.CreateModel(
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
    ]
