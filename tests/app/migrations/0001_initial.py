import os
import time

from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    operations = [
        migrations.CreateModel(
            name="Effect",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("key", models.CharField(db_index=True, max_length=200)),
                ("detail", models.CharField(default="", max_length=200)),
                ("pid", models.IntegerField(default=os.getpid)),
                ("at", models.FloatField(default=time.time)),
            ],
        ),
    ]
