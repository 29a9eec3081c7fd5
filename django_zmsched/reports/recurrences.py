"""Puts a recurrence rule into words, with the parts that it takes from its start."""

from collections.abc import Iterable, Iterator, Sequence

from django.utils.dates import MONTHS, WEEKDAYS
from django.utils.text import capfirst, get_text_list
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ..triggers import bounds, rules
from ..triggers.recurrence import Recurrence
from ..triggers.ruledays import day_filter
from . import words


def describe(recurrence: Recurrence) -> str:
    """Return a sentence such as "Every 2 weeks, on Friday, at 09:00"."""
    rule = recurrence.rule
    with words.in_one_language():
        parts = [_pace(rule), *_days(recurrence), *_times(recurrence)]
        if rule.bysetpos:
            parts.append(_("only the %s of these each time") % _places(rule.bysetpos))
        if rule.count:
            parts.append(ngettext("%s time", "%s times", rule.count) % words.count(rule.count))
        if rule.until and rule.until.year < bounds.END.year:
            end = bounds.end(rule.until, recurrence.zone).astimezone(recurrence.zone)
            parts.append(_("until %s") % words.zoned(end))
        return str(capfirst(", ".join(parts)))


def cautions(recurrence: Recurrence) -> Iterator[str]:
    """Warn of a rule that passes over shorter months."""
    rule, chosen = recurrence.rule, day_filter(recurrence.rule, recurrence.start)
    if rule.freq == "MONTHLY" and not rule.bymonth and min(chosen.monthdays, default=0) > 28:
        days = ",".join(map(str, range(28, (day := chosen.monthdays[0]) + 1)))
        text = _(
            "A month without day %(day)s is passed over. "
            "To take its last day instead, write BYMONTHDAY=%(days)s;BYSETPOS=-1."
        )
        yield text % {"day": day, "days": days}


def _pace(rule: rules.Rule) -> str:
    one, several = {
        "SECONDLY": (_("every second"), _("every %s seconds")),
        "MINUTELY": (_("every minute"), _("every %s minutes")),
        "HOURLY": (_("every hour"), _("every %s hours")),
        "DAILY": (_("every day"), _("every %s days")),
        "WEEKLY": (_("every week"), _("every %s weeks")),
        "MONTHLY": (_("every month"), _("every %s months")),
        "YEARLY": (_("every year"), _("every %s years")),
    }[rule.freq]
    return several % rule.interval if rule.interval > 1 else one


def _days(recurrence: Recurrence) -> Iterator[str]:
    rule, chosen = recurrence.rule, day_filter(recurrence.rule, recurrence.start)
    if months := rule.bymonth or (chosen.months if rule.freq == "YEARLY" else ()):
        yield _("in %s") % _listed(MONTHS[each] for each in months)
    if chosen.weeks:
        yield _("in the %s week of the year") % _places(chosen.weeks)
    if chosen.yeardays:
        yield _("on the %s day of the year") % _places(chosen.yeardays)
    if chosen.monthdays:
        yield _("on the %s day of the month") % _places(chosen.monthdays)
    if chosen.weekdays:
        numbered = _("the %(nth)s %(day)s")
        days = _listed(
            numbered % {"nth": _place(nth), "day": WEEKDAYS[day]} if nth else WEEKDAYS[day]
            for day, nth in chosen.weekdays
        )
        yield (_("if it is %s") if chosen.yeardays or chosen.monthdays else _("on %s")) % days


def _times(recurrence: Recurrence) -> Iterator[str]:
    rule, start = recurrence.rule, recurrence.start
    period = rules.PERIODS[rule.freq]
    hours = rule.byhour or (start.hour,) * (period > 3600)
    minutes = rule.byminute or (start.minute,) * (period > 60)
    seconds = rule.bysecond or (start.second,) * (period > 1)
    if period > 3600 and len(hours) * len(minutes) * len(seconds) <= 6:
        clocks = (f"{h:02}:{m:02}:{s:02}" for h in hours for m in minutes for s in seconds)
        yield _("at %s") % _listed(each.removesuffix(":00") for each in clocks)
        return
    if hours:
        yield _("in hour %s") % _listed(hours)
    if minutes:
        yield _("at minute %s") % _listed(minutes)
    if seconds and (seconds != (0,) or period == 1):
        yield _("at second %s") % _listed(seconds)


def _places(numbers: Sequence[int]) -> str:
    return _listed(map(_place, sorted(numbers, key=lambda each: (each < 0, each))))


def _place(number: int) -> str:
    """Word a position: 2 is "2nd", -1 is "last", and -2 is "2nd last"."""
    size = abs(number)
    forms = {1: _("%sst"), 2: _("%snd"), 3: _("%srd")}
    ordinal = forms.get(0 if size % 100 in (11, 12, 13) else size % 10, _("%sth")) % size
    return ordinal if number > 0 else _("last") if size == 1 else _("%s last") % ordinal


def _listed(items: Iterable[object]) -> str:
    return str(get_text_list([str(each) for each in items], _("and")))
