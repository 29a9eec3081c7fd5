"""Tags and filters for our admin pages. Django imports them even in a project without the admin."""

import secrets
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django import template
from django.urls import reverse
from django.utils.html import format_html
from django.utils.http import urlencode
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy as _

from ..models import Job, Run
from ..reports import access, charts, crons, problems, queues, traffic, words
from ..reports.replicas import Cluster
from ..store.jobs.lifecycle import NEVER

register = template.Library()
_FILTERS = words.span, words.exact, words.stamp, words.zoned, words.count, words.pretty, words.by
for function in _FILTERS:
    register.filter(f"zm_{function.__name__}", function)
register.filter("zm_may_see", access.may_see)
register.filter("zm_query", urlencode)
register.simple_tag(crons.describe_needs, name="zm_describe_needs")

_LABELS = {
    **dict(Job.State.choices),
    **dict(Run.Outcome.choices),
    "due": _("due"),
    "held": _("held"),
    "later": _("later"),
    "retrying": _("retrying"),
    "waiting": _("waiting"),
    "claimed": _("claimed"),
    "active": _("active"),
    "overdue": _("overdue"),
    "resting": _("resting"),
    "inert": _("inert"),
    "ended": _("ended"),
    "disabled": _("disabled"),
    "broken": _("broken"),
    "released": _("released"),
    "expired": _("expired"),
    "late": _("late"),
    "unfinished": _("unfinished"),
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
    if not instant or instant >= NEVER:
        return ""
    parts = instant.isoformat(), words.stamp(instant), words.relative(instant, now)
    return format_html('<time datetime="{}" title="{}">{}</time>', *parts)


@register.simple_block_tag(takes_context=True)
def zm_link(
    context: template.RequestContext, content: str, model: str, pk: Any = None, **query: Any
) -> str:
    """Link to a row or a list. A user who may not open it gets the text without the link."""
    request: Any = context.request
    if not access.may_see(request.user, model):
        return format_html("<span>{}</span>", content)
    page = f"admin:django_zmsched_{model}_{'change' if pk else 'changelist'}"
    url = reverse(page, args=[pk] if pk else [], current_app=request.current_app)
    href = f"{url}?{urlencode(query)}" if query else url
    return format_html('<a href="{}">{}</a>', href, content)


@register.simple_tag
def zm_once() -> str:
    """Return a hidden form field with a random value, which detects a form submitted twice.

    Two copies of a form get different values, even if they are filled in alike.
    """
    return format_html('<input type="hidden" name="once" value="{}">', secrets.token_hex(16))


@dataclass(eq=False)
class _Frame(template.Node):
    nodelist: template.NodeList

    def render(self, context: template.Context) -> str:
        english = "" if words.has_translation() else mark_safe(' lang="en" dir="ltr"')
        with words.in_one_language():
            return format_html('<div id="zm"{}>{}</div>', english, self.nodelist.render(context))


@register.tag
def zm_frame(parser: template.base.Parser, token: template.base.Token) -> template.Node:
    """Wrap our part of an admin page, so that all of it is shown in the same language.

    If we have no translation for the user's language, it is marked as English and left-to-right.
    """
    nodelist = parser.parse(("endzm_frame",))
    parser.delete_first_token()
    return _Frame(nodelist)


@register.simple_tag(takes_context=True)
def zm_overview(context: template.RequestContext) -> dict[str, Any] | None:
    """Fetch the overview's data. This is a tag because Django's own view renders that page."""
    request: Any = context.request
    may_change = request.user.has_perm("django_zmsched.change_job")
    if not (may_change or request.user.has_perm("django_zmsched.view_job")):
        return None
    cluster = Cluster.read()
    census = queues.census(cluster)
    period = "day" if request.GET.get("period") == "day" else "hour"
    points, total = traffic.over(period, cluster.now)
    found = problems.find(cluster, census)
    return {
        "now": cluster.now,
        "here": request.get_full_path(),
        "may_change": may_change,
        "census": census,
        "waited": cluster.now - census.oldest_due if census.oldest_due else None,
        "problems": found,
        "headline": problems.headline(found, census),
        "cap": queues.CAP,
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
