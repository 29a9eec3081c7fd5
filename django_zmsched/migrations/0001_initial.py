import datetime

from django.db import migrations, models

import django_zmsched.models.schema


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Lease",
            fields=[
                (
                    "key",
                    django_zmsched.models.schema.ExactCharField(
                        max_length=255, primary_key=True, serialize=False, verbose_name="name"
                    ),
                ),
                (
                    "holder",
                    django_zmsched.models.schema.ExactCharField(
                        max_length=255, verbose_name="holder"
                    ),
                ),
                ("expires_at", models.DateTimeField(verbose_name="expires at")),
                ("released", models.BooleanField(default=False)),
            ],
            options={
                "verbose_name": "lease",
                "verbose_name_plural": "leases",
                "default_permissions": ["view", "change"],
            },
        ),
        migrations.CreateModel(
            name="LimitKey",
            fields=[
                (
                    "key",
                    django_zmsched.models.schema.ExactCharField(
                        max_length=200, primary_key=True, serialize=False, verbose_name="key"
                    ),
                ),
                ("policy", models.CharField(default="", max_length=200, verbose_name="limit")),
                ("shape", models.CharField(default="", max_length=16)),
                ("admitted", models.JSONField(default=list)),
                ("starts", models.JSONField(default=list)),
                ("idle_at", models.DateTimeField()),
            ],
            options={
                "verbose_name": "limit",
                "verbose_name_plural": "limits",
                "default_permissions": ["view"],
            },
        ),
        migrations.CreateModel(
            name="PausedQueue",
            fields=[
                (
                    "name",
                    django_zmsched.models.schema.ExactCharField(
                        max_length=100, primary_key=True, serialize=False
                    ),
                ),
                ("paused_at", models.DateTimeField()),
            ],
            options={
                "default_permissions": [],
            },
        ),
        migrations.CreateModel(
            name="Batch",
            fields=[
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                (
                    "state",
                    django_zmsched.models.schema.ExactCharField(
                        default="open", max_length=10, verbose_name="state"
                    ),
                ),
                ("total", models.IntegerField(default=0, verbose_name="jobs")),
                ("created_at", models.DateTimeField(verbose_name="created at")),
                ("finished_at", models.DateTimeField(null=True, verbose_name="finished at")),
                ("then_json", django_zmsched.models.schema.UnicodeTextField(null=True)),
                ("on_failure_json", django_zmsched.models.schema.UnicodeTextField(null=True)),
                ("callback_id", models.UUIDField(null=True, verbose_name="callback")),
            ],
            options={
                "verbose_name": "batch",
                "verbose_name_plural": "batches",
                "default_permissions": ["view", "change"],
                "indexes": [
                    models.Index(fields=["state", "finished_at"], name="zmsched_batch_state")
                ],
            },
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                (
                    "name",
                    django_zmsched.models.schema.ExactCharField(
                        max_length=200, verbose_name="name"
                    ),
                ),
                (
                    "queue",
                    django_zmsched.models.schema.ExactCharField(
                        default="default", max_length=100, verbose_name="queue"
                    ),
                ),
                ("priority", models.IntegerField(default=0, verbose_name="priority")),
                (
                    "state",
                    django_zmsched.models.schema.ExactCharField(
                        choices=[
                            ("pending", "pending"),
                            ("running", "running"),
                            ("published", "published"),
                            ("done", "done"),
                            ("dead", "dead"),
                            ("cancelled", "cancelled"),
                        ],
                        default="pending",
                        max_length=10,
                        verbose_name="state",
                    ),
                ),
                ("reason", models.CharField(default="", max_length=20, verbose_name="reason")),
                (
                    "stage",
                    django_zmsched.models.schema.ExactCharField(default="ready", max_length=5),
                ),
                ("token", models.IntegerField(default=0)),
                ("attempts", models.IntegerField(default=0, verbose_name="attempts")),
                ("crashes", models.SmallIntegerField(default=0)),
                (
                    "replica",
                    django_zmsched.models.schema.ExactCharField(
                        max_length=100, null=True, verbose_name="replica"
                    ),
                ),
                ("enqueued_at", models.DateTimeField(verbose_name="enqueued at")),
                ("due_at", models.DateTimeField(verbose_name="due at")),
                ("next_attempt_at", models.DateTimeField(verbose_name="next attempt at")),
                ("expires_at", models.DateTimeField(null=True, verbose_name="expires at")),
                ("started_at", models.DateTimeField(null=True, verbose_name="started at")),
                ("finished_at", models.DateTimeField(null=True, verbose_name="finished at")),
                (
                    "dedupe_key",
                    django_zmsched.models.schema.UnicodeTextField(
                        null=True, verbose_name="dedupe key"
                    ),
                ),
                (
                    "coalesce_key",
                    django_zmsched.models.schema.UnicodeTextField(
                        null=True, verbose_name="coalesce key"
                    ),
                ),
                (
                    "key_digest",
                    django_zmsched.models.schema.ExactCharField(max_length=40, null=True),
                ),
                (
                    "key_scope",
                    django_zmsched.models.schema.ExactCharField(max_length=210, null=True),
                ),
                ("dedupe_seconds", models.BigIntegerField(default=0)),
                (
                    "correlation_id",
                    django_zmsched.models.schema.ExactCharField(
                        max_length=200, null=True, verbose_name="correlation id"
                    ),
                ),
                (
                    "limit_key",
                    django_zmsched.models.schema.ExactCharField(
                        max_length=200, null=True, verbose_name="limit"
                    ),
                ),
                ("batch_id", models.UUIDField(null=True, verbose_name="batch")),
                ("payload_json", django_zmsched.models.schema.UnicodeTextField(default="{}")),
                ("metadata_json", django_zmsched.models.schema.UnicodeTextField(null=True)),
                ("options_json", django_zmsched.models.schema.UnicodeTextField(null=True)),
                ("result_json", django_zmsched.models.schema.UnicodeTextField(null=True)),
                ("progress_json", django_zmsched.models.schema.UnicodeTextField(null=True)),
                ("history_json", django_zmsched.models.schema.UnicodeTextField(null=True)),
                (
                    "error_type",
                    django_zmsched.models.schema.ExactCharField(
                        default="", max_length=200, verbose_name="error"
                    ),
                ),
                (
                    "error",
                    django_zmsched.models.schema.UnicodeTextField(
                        default="", verbose_name="traceback"
                    ),
                ),
            ],
            options={
                "verbose_name": "job",
                "verbose_name_plural": "jobs",
                "permissions": [("view_job_data", "Can view payloads, results and tracebacks")],
                "default_permissions": ["view", "change"],
                "indexes": [
                    django_zmsched.models.schema.PartialIndex(
                        fields=["queue", "name", "-priority", "next_attempt_at", "id"],
                        name="zmsched_job_ready",
                        unique=False,
                        where={"stage": "ready", "state": "pending"},
                    ),
                    django_zmsched.models.schema.PartialIndex(
                        fields=["next_attempt_at"],
                        name="zmsched_job_later",
                        unique=False,
                        where={"stage": "later", "state": "pending"},
                    ),
                    django_zmsched.models.schema.PartialIndex(
                        fields=["expires_at"],
                        name="zmsched_job_expiring",
                        unique=False,
                        where={"expires_at__isnull": False, "state": "pending"},
                    ),
                    django_zmsched.models.schema.PartialIndex(
                        fields=["replica"],
                        name="zmsched_job_running",
                        unique=False,
                        where={"state": "running"},
                    ),
                    django_zmsched.models.schema.PartialIndex(
                        fields=["next_attempt_at"],
                        name="zmsched_job_published",
                        unique=False,
                        where={"state": "published"},
                    ),
                    django_zmsched.models.schema.PartialIndex(
                        fields=["state", "dedupe_seconds", "finished_at"],
                        name="zmsched_job_finished",
                        unique=False,
                        where={"finished_at__isnull": False},
                    ),
                    django_zmsched.models.schema.PartialIndex(
                        fields=["key_digest", "key_scope"],
                        name="zmsched_job_key",
                        unique=True,
                        where={"key_digest__isnull": False},
                    ),
                    django_zmsched.models.schema.PartialIndex(
                        fields=["correlation_id"],
                        name="zmsched_job_correlation",
                        unique=False,
                        where={"correlation_id__isnull": False},
                    ),
                    django_zmsched.models.schema.PartialIndex(
                        fields=[
                            "limit_key",
                            "state",
                            "stage",
                            "-priority",
                            "next_attempt_at",
                            "id",
                        ],
                        name="zmsched_job_limited",
                        unique=False,
                        where={"limit_key__isnull": False},
                    ),
                    django_zmsched.models.schema.PartialIndex(
                        fields=["limit_key", "due_at", "id"],
                        name="zmsched_job_ordered",
                        unique=False,
                        where={"limit_key__isnull": False, "state": "pending"},
                    ),
                    django_zmsched.models.schema.PartialIndex(
                        fields=["batch_id", "state"],
                        name="zmsched_job_batch",
                        unique=False,
                        where={"batch_id__isnull": False},
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Nudge",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("limit_key", django_zmsched.models.schema.ExactCharField(max_length=200)),
                ("limit_name", django_zmsched.models.schema.ExactCharField(max_length=100)),
                ("at", models.DateTimeField()),
            ],
            options={
                "default_permissions": [],
                "indexes": [
                    models.Index(fields=["at"], name="zmsched_nudge_due"),
                    models.Index(fields=["limit_key"], name="zmsched_nudge_key"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Replica",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "name",
                    django_zmsched.models.schema.ExactCharField(
                        max_length=100, verbose_name="name"
                    ),
                ),
                ("started_at", models.DateTimeField(verbose_name="started at")),
                ("beat_at", models.DateTimeField(verbose_name="last beat")),
                ("expires_at", models.DateTimeField(verbose_name="expires at")),
                ("serves", models.JSONField(default=dict)),
                ("busy", models.IntegerField(default=0, verbose_name="busy slots")),
                ("progress", models.JSONField(default=dict)),
                (
                    "trouble",
                    django_zmsched.models.schema.UnicodeTextField(
                        default="", verbose_name="trouble"
                    ),
                ),
            ],
            options={
                "verbose_name": "replica",
                "verbose_name_plural": "replicas",
                "default_permissions": [],
                "constraints": [
                    models.UniqueConstraint(fields=("name",), name="zmsched_replica_name")
                ],
            },
        ),
        migrations.CreateModel(
            name="Run",
            fields=[
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                (
                    "name",
                    django_zmsched.models.schema.ExactCharField(
                        max_length=401, verbose_name="schedule"
                    ),
                ),
                ("scheduled_for", models.DateTimeField(verbose_name="scheduled for")),
                (
                    "outcome",
                    models.CharField(
                        choices=[
                            ("running", "running"),
                            ("done", "done"),
                            ("failed", "failed"),
                            ("timed-out", "timed out"),
                            ("lost", "lost"),
                            ("missed", "missed"),
                            ("still-running", "still running"),
                            ("paused", "paused"),
                            ("enqueued", "enqueued"),
                        ],
                        max_length=16,
                        verbose_name="outcome",
                    ),
                ),
                ("count", models.BigIntegerField(default=1, verbose_name="instants")),
                ("through", models.DateTimeField(null=True, verbose_name="through")),
                ("manual", models.BooleanField(default=False, verbose_name="run by hand")),
                (
                    "replica",
                    django_zmsched.models.schema.ExactCharField(
                        default="", max_length=100, verbose_name="replica"
                    ),
                ),
                ("started_at", models.DateTimeField(null=True, verbose_name="started at")),
                ("finished_at", models.DateTimeField(null=True, verbose_name="finished at")),
                ("job_id", models.UUIDField(null=True, verbose_name="job")),
                (
                    "error",
                    django_zmsched.models.schema.UnicodeTextField(default="", verbose_name="error"),
                ),
            ],
            options={
                "verbose_name": "run",
                "verbose_name_plural": "runs",
                "default_permissions": ["view"],
                "indexes": [
                    models.Index(fields=["name", "scheduled_for"], name="zmsched_run_history"),
                    models.Index(fields=["finished_at"], name="zmsched_run_finished"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Sample",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("minute", models.DateTimeField()),
                ("replica", django_zmsched.models.schema.ExactCharField(max_length=100)),
                ("done", models.IntegerField(default=0)),
                ("failed", models.IntegerField(default=0)),
                ("lags", models.JSONField(default=dict)),
            ],
            options={
                "default_permissions": [],
                "constraints": [
                    models.UniqueConstraint(
                        fields=("minute", "replica"), name="zmsched_sample_minute"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Schedule",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "name",
                    django_zmsched.models.schema.ExactCharField(
                        max_length=401, verbose_name="name"
                    ),
                ),
                (
                    "fingerprint",
                    django_zmsched.models.schema.ExactCharField(default="", max_length=20),
                ),
                ("aliases", models.JSONField(default=list)),
                (
                    "cron",
                    models.CharField(
                        blank=True, default="", max_length=1000, verbose_name="cron expression"
                    ),
                ),
                ("every", models.DurationField(blank=True, null=True, verbose_name="interval")),
                (
                    "time_zone",
                    models.CharField(default="UTC", max_length=100, verbose_name="time zone"),
                ),
                (
                    "tolerance",
                    models.DurationField(
                        default=datetime.timedelta(seconds=60), verbose_name="tolerance"
                    ),
                ),
                (
                    "catch_up",
                    models.CharField(default="none", max_length=10, verbose_name="catch up"),
                ),
                (
                    "jitter",
                    models.DurationField(default=datetime.timedelta(0), verbose_name="jitter"),
                ),
                ("enabled", models.BooleanField(default=True, verbose_name="enabled")),
                (
                    "job_name",
                    django_zmsched.models.schema.ExactCharField(
                        default="", max_length=200, verbose_name="job"
                    ),
                ),
                (
                    "queue",
                    django_zmsched.models.schema.ExactCharField(
                        default="default", max_length=100, verbose_name="queue"
                    ),
                ),
                ("priority", models.IntegerField(default=0, verbose_name="priority")),
                ("payload_json", django_zmsched.models.schema.UnicodeTextField(default="{}")),
                ("expires", models.DurationField(blank=True, null=True, verbose_name="expires")),
                ("next_at", models.DateTimeField(verbose_name="next instant")),
                ("fire_at", models.DateTimeField(null=True)),
                ("paused", models.BooleanField(default=False, verbose_name="paused")),
                ("run_requested", models.BooleanField(default=False)),
                ("last_run_id", models.UUIDField(null=True)),
                ("last_job_id", models.UUIDField(null=True)),
                (
                    "error",
                    django_zmsched.models.schema.UnicodeTextField(default="", verbose_name="error"),
                ),
            ],
            options={
                "verbose_name": "schedule",
                "verbose_name_plural": "schedules",
                "indexes": [
                    models.Index(fields=["fire_at"], name="zmsched_schedule_due"),
                    django_zmsched.models.schema.PartialIndex(
                        fields=["fingerprint"],
                        name="zmsched_schedule_coded",
                        unique=False,
                        where={"fingerprint__gt": ""},
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(fields=("name",), name="zmsched_schedule_name")
                ],
            },
        ),
    ]
