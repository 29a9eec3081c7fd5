from django.db import migrations, models

from django_zmsched.models.schema import ExactCharField, UnicodeTextField


class Migration(migrations.Migration):
    """Only tables and nullable columns are added, which replicas of release 1.0 do not notice."""

    dependencies = [("django_zmsched", "0003_indexes")]

    operations = [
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
            name="NameSample",
            fields=[
                (
                    "id",
                    models.BigAutoField("ID", auto_created=True, primary_key=True, serialize=False),
                ),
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
    ]
