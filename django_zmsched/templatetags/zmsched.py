"""For the admin's templates. Django imports this in every project, with the admin or without."""

from datetime import datetime
from typing import Any

from django import template
from django.utils.html import format_html
from django.utils.http import urlencode
from django.utils.translation import gettext_lazy as _

from ..models import Job, Run
from ..reports import charts, problems, queues, schedules, traffic, words
from ..reports.replicas import Cluster

register = template.Library()
for function in (words.span, words.stamp, words.zoned, words.count, schedules.why):
    register.filter(f"zm_{function.__name__}", function)
register.simple_tag(words.describe_needs, name="zm_describe_needs")

_LABELS = {
    **dict(Job.State.choices),
    **dict(Run.Outcome.choices),
    "due": _("due"),
    "held": _("held"),
    "later": _("later"),
    "retrying": _("retrying"),
    "claimed": _("claimed"),
    "active": _("active"),
    "overdue": _("overdue"),
    "inert": _("inert"),
    "disabled": _("disabled"),
    "broken": _("broken"),
    "released": _("released"),
    "expired": _("expired"),
    "open": _("open"),
    "live": _("live"),
    "troubled": _("in trouble"),
    "silent": _("silent"),
}


@register.filter
def zm_label(word: str) -> str:
    return str(_LABELS.get(word, word))


@register.filter
def zm_pill(word: str) -> str:
    return format_html('<span class="zm-pill zm-{}">{}</span>', word, zm_label(word))


@register.filter
def zm_when(instant: datetime | None, now: datetime) -> str:
    if not instant:
        return ""
    parts = instant.isoformat(), words.stamp(instant), words.relative(instant, now)
    return format_html('<time datetime="{}" title="{}">{}</time>', *parts)


@register.filter
def zm_query(parameters: dict[str, str]) -> str:
    return urlencode(parameters)


@register.simple_tag(takes_context=True)
def zm_overview(context: template.RequestContext) -> dict[str, Any] | None:
    """The site's own view serves an app's index, so its template has to fetch the data."""
    request: Any = context.request
    may_change = request.user.has_perm("django_zmsched.change_job")
    if not (may_change or request.user.has_perm("django_zmsched.view_job")):
        return None
    cluster = Cluster.read()
    census = queues.census(cluster)
    period = "day" if request.GET.get("period") == "day" else "hour"
    points, total = traffic.over(period, cluster.now)
    return {
        "now": cluster.now,
        "here": request.get_full_path(),
        "may_change": may_change,
        "census": census,
        "waited": cluster.now - census.oldest_due if census.oldest_due else None,
        "problems": problems.find(cluster, census),
        "health": cluster.health()[1],
        "replicas": [(each, cluster.state_of(each)) for each in cluster.replicas],
        "relays": bool(census.unpublished or census.totals["published"].number),
        "period": period,
        "total": total,
        "lags": [total.lag(each) for each in charts.PERCENTILES],
        "done": charts.bars(points, [point.done for point in points]),
        "failed": charts.bars(points, [point.failed for point in points]),
        "lag": charts.lags(points),
    }
