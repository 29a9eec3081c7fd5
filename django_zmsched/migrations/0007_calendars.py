from django.db import migrations, models

from django_zmsched.models.schema import ExactCharField

from ._online import AddColumns


class Migration(migrations.Migration):
    """Adds nullable columns, which replicas of release 1.1 do not notice."""

    atomic = False
    dependencies = [("django_zmsched", "0006_turns_and_several_limits")]

    operations = [
        AddColumns(
            "Schedule",
            {
                "rrule": models.TextField(blank=True, null=True, verbose_name="recurrence rule"),
                "starts_at": models.DateTimeField(blank=True, null=True, verbose_name="starts at"),
                "ends_at": models.DateTimeField(blank=True, null=True, verbose_name="ends at"),
                "dtstart": models.CharField(max_length=19, null=True),
                "count_ends_at": models.DateTimeField(null=True),
                "overlap": models.CharField(
                    blank=True, max_length=10, null=True, verbose_name="overlap"
                ),
                "own_queue": ExactCharField(max_length=100, null=True),
                "own_priority": models.IntegerField(null=True),
                "keeps_owed": models.BooleanField(null=True),
            },
        ),
    ]
