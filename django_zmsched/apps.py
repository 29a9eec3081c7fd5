from django.apps import AppConfig
from django.core import checks as django_checks
from django.utils.translation import gettext_lazy as _


class ZmschedConfig(AppConfig):
    name = "django_zmsched"
    verbose_name = _("Scheduler")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from . import checks
        from .common import imports
        from .contrib import sentry_privacy

        django_checks.register(checks.check_project, "zmsched")
        django_checks.register(checks.check_deployment, "zmsched", deploy=True)
        imports.after("sentry_sdk", sentry_privacy.install)
