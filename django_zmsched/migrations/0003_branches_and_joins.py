from django.db import migrations, models

from django_zmsched.models.schema import ExactCharField, UnicodeTextField

from ._online import AddColumns


class Migration(migrations.Migration):
    """Adds nullable columns, which replicas of release 1.1 do not notice."""

    atomic = False

    dependencies = [("django_zmsched", "0002_release_1_1")]

    operations = [
        AddColumns(
            "Job",
            {
                "orphaned_token": models.IntegerField(null=True),
                "setbacks": models.IntegerField(null=True),
                "waits_json": UnicodeTextField(null=True),
            },
        ),
        AddColumns(
            "Step",
            {
                "branch": ExactCharField(max_length=16, null=True),
                "turn": models.IntegerField(null=True),
            },
        ),
        AddColumns("InboxItem", {"place": models.UUIDField(null=True)}),
        AddColumns("LimitKey", {"holder_id": models.UUIDField(null=True)}),
        AddColumns("Batch", {"joined": models.IntegerField(null=True)}),
    ]
