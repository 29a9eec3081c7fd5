"""Cron expressions in plain words."""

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
    """A cron expression in plain words, or nothing without the `describe` extra."""
    try:
        import cron_descriptor  # type: ignore[import-untyped]
    except ImportError:
        return ""
    parsed = dialect.parse(expression)
    # The library would word `*/90` as every 90 minutes, and does not know all our spellings.
    second, minute, hour, day, month, weekday = parsed.plain_fields()
    days = [(day, weekday)]
    if not parsed.says_both and not any(parsed.fields[each].startswith("*") for each in (3, 5)):
        # Either may match, which some versions of the library word as if both had to.
        days = [(day, "*"), ("*", weekday)]
    if "," in day and "L" in day:  # It words the last day only where that stands alone.
        others = ",".join(each for each in day.split(",") if each != "L")
        days = [(others, days[0][1]), ("L", days[0][1]), *days[1:]]
    locale = _nearest_locale(Path(cron_descriptor.__file__).with_name("locale"))
    options = cron_descriptor.Options(locale_code=locale, use_24hour_time_format=True)
    try:
        described = [
            cron_descriptor.get_description(
                f"{second} {minute} {hour} {of_month} {month} {of_week}".upper(), options
            )
            for of_month, of_week in days
        ]
    except Exception:
        return ""  # The expression is valid, and is shown anyway; the words are a courtesy.
    return _("; or: ").join(described)


def _nearest_locale(catalogues: Path) -> str:
    """Django's languages are like `de`, and the library's like `de_DE`."""
    wanted = translation.to_locale(translation.get_language() or "en-us")
    wanted = {"zh_Hant": "zh_TW"}.get(wanted, wanted)
    same_language = sorted(
        each.stem for each in catalogues.glob(f"{wanted.partition('_')[0]}_*.mo")
    )
    return wanted if wanted in same_language else next(iter(same_language), "en_US")


def cautions(expression: str) -> list[str]:
    """Where a cron expression does not fire as it seems to say."""
    return list(dialect.parse(expression).uneven_steps())
