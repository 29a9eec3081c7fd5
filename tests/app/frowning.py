from django_zmsched import cron

from .tasks import frowns

cron("* * * * * *", name="frowning", runs="once-per-cluster")(scheduled := lambda: frowns())
