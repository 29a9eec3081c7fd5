from collections.abc import Collection

from django.apps import AppConfig
from django.core import checks as django_checks
from django.utils.translation import gettext_lazy as _


class ZmschedConfig(AppConfig):
    name = "django_zmsched"
    verbose_name = _("Scheduler")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from . import checks
        from .models import Job
        from .store import eager
        from .store.jobs import operations

        django_checks.register(checks.check_project, "zmsched")
        django_checks.register(checks.check_deployment, "zmsched", deploy=True)
        eager.runner = _run_eagerly
        Job._operations = operations


def _run_eagerly(names: Collection[str]) -> None:
    from .runtime import draining  # Late, since few processes need a worker's code.

    draining.run_eagerly(names)
