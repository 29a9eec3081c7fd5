from importlib.util import find_spec
from pathlib import Path

from django.utils import translation
from django.utils.translation import gettext as _

from ..triggers import dialect


def describe_needs() -> str:
    if find_spec("cron_descriptor"):
        return ""
    return _('To read this in words: pip install "django-zmsched[describe]"')


def describe(expression: str) -> str:
    """Return a cron expression in plain words, or "" if the `describe` extra is not installed."""
    try:
        import cron_descriptor  # type: ignore[import-untyped]
    except ImportError:
        return ""
    parsed = dialect.parse(expression)
    locale = _nearest_locale(Path(cron_descriptor.__file__).with_name("locale"))
    options = cron_descriptor.Options(locale_code=locale, use_24hour_time_format=True)
    time, month = _time_of_day(parsed), parsed.plain_fields()[4]

    def words(day: str, weekday: str) -> str:
        whole = f"{time} {day} {month} {weekday if day == '*' else '*'}"
        text = cron_descriptor.get_description(whole, options)
        if "*" not in (day, weekday):
            # Given both day fields, some versions of the library say "or" and others "only". So
            # the weekday is worded by itself, which always reads as a further condition.
            alone = cron_descriptor.ExpressionDescriptor(f"0 0 * * {weekday}", options)
            text += alone.get_description(cron_descriptor.DescriptionTypeEnum.DAYOFWEEK)
        return str(text)

    try:
        described = _("; or: ").join(words(*each) for each in _days(parsed))
    except Exception:
        return ""  # The description is optional, and the expression is shown anyway.
    # Versions before 2.1 leave a blank in place of the word "fourth".
    return "" if "#4" in parsed.fields[5] and "  " in described else described


def _time_of_day(parsed: dialect.Expression) -> str:
    """Return the second, minute and hour fields, in a form that the library words truthfully."""
    second, minute, hour = parsed.plain_fields()[:3]
    once_an_hour = len(parsed.seconds) == len(parsed.minutes) == 1
    if hour.startswith("*"):
        return f"{second} {minute} {hour}"
    if once_an_hour and (second == "0" or len(parsed.hours) == 1):
        # Some versions word `0 9-17` as "between 09:00 and 17:59", with no hint of how often.
        hour = ",".join(map(str, parsed.hours))
    else:
        # The library words an hour in a list as "at 03:00", even if it fires until 03:59.
        hour = ",".join(f"{run[0]}-{run[-1]}" for run in dialect.consecutive(parsed.hours))
    return f"{second} {minute} {hour}"


def _days(parsed: dialect.Expression) -> list[tuple[str, str]]:
    """Return pairs of a day of the month and of the week. A date must match both of some pair."""
    *_time, day, _month, weekday = parsed.plain_fields()
    # The library cannot read L (the last day) inside a list.
    days = [day.removesuffix(",L"), "L"] if day.endswith(",L") else [day]
    if not parsed.takes_either_day:
        return [(each, weekday) for each in days]
    if "*" in (day, weekday):
        return [("*", "*")]
    return [*((each, "*") for each in days), ("*", weekday)]


def _nearest_locale(catalogues: Path) -> str:
    """Pick the library's locale, such as `de_DE`, for Django's active language, such as `de`."""
    wanted = translation.to_locale(translation.get_language() or "en-us")
    wanted = {"zh_Hant": "zh_TW"}.get(wanted, wanted)
    language = wanted.partition("_")[0]
    same_language = sorted(each.stem for each in catalogues.glob(f"{language}_*.mo"))
    return wanted if wanted in same_language else next(iter(same_language), "en_US")
