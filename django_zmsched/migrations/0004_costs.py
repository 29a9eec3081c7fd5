from django.db import migrations, models

from django_zmsched.models.schema import PartialIndex

from ._online import AddColumns, AddIndexOnline


class Migration(migrations.Migration):
    """Adds a nullable column and an index, which replicas of release 1.1 do not notice."""

    atomic = False

    dependencies = [("django_zmsched", "0003_branches_and_joins")]

    operations = [
        AddColumns("InboxItem", {"allowance": models.IntegerField(null=True)}),
        AddIndexOnline(
            "InboxItem",
            PartialIndex(
                name="zmsched_inbox_event",
                fields=["job_id", "id"],
                where={"sent_at__isnull": False},
            ),
        ),
    ]
