"""Words the causes for which instants were missed or late, and for which runs were lost."""

from django.utils.translation import gettext as _

from ..models import Run
from ..models.schedules import Cause
from . import words


def _facts(cause: Cause) -> dict[str, str]:
    times = {"since": cause.since, "until": cause.until}
    return {"by": cause.by, **{name: words.stamp(at) for name, at in times.items() if at}}


def hindrance(cause: Cause | None) -> str:
    """Say what kept a schedule from firing at an instant, or return "" if that is not known."""
    if cause is None:
        return ""
    text = {
        "last-shut-down": _(
            "No replica was running this schedule from %(since)s to %(until)s: "
            "the last one, %(by)s, had been shut down."
        ),
        "last-died": _(
            "No replica was running this schedule from %(since)s to %(until)s: "
            "the last one, %(by)s, had died or lost touch with the database."
        ),
        "no-replica": _(
            "No replica was running this schedule until %(until)s, as far as is known."
        ),
        "no-database": _("Replica %(by)s could not use the database from %(since)s to %(until)s."),
        "stalled": _(
            "Replica %(by)s fired nothing from %(since)s to %(until)s: "
            "it was frozen or held up, or the clock jumped."
        ),
        "resting": _("Replica %(by)s was resting, because it had lost the lease in a run."),
        "recovering": _(
            "After an outage, the replicas waited to see whether the run before it was still going."
        ),
        "lease-held": _("Its lease was held by somebody else."),
        "no-lease-store": _("The lease store was failing."),
    }
    return text.get(cause.kind, "") % _facts(cause)


def loss(run: Run) -> str:
    """Say how a run lost its lease, or return "" if it noticed that by itself or did not."""
    if (cause := run.loss) is None:
        return ""
    kind, _colon, user = cause.by.partition(":")
    released = {
        "user": _("Its lease was released by %(user)s in the admin."),
        "command": _("Its lease was released by the zmsched command."),
    }
    text = {
        "released": released.get(kind, _("Its lease was released by code.")),
        "expired": _("Its lease ran out, because its replica did not renew it in time."),
        "died": _("Its replica died or lost touch with the database, after a beat at %(since)s."),
        "shut-down": _("Its replica was shut down at %(since)s, and could not record its end."),
        "gone": _("Its replica died, or was shut down without recording its end."),
    }
    return text.get(cause.kind, "") % {**_facts(cause), "user": user}
