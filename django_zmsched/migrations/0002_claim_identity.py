from django.db import migrations, models


class Migration(migrations.Migration):
    """Only nullable columns are added, so replicas of release 1.0 keep working on these tables."""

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
    ]
