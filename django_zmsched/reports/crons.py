"""Puts cron expressions into plain words."""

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
    # Give the library plain fields: it misreads `*/90`, and does not know all of our spellings.
    second, minute, hour, day, month, weekday = parsed.plain_fields()
    days = [(day, weekday)]
    if not parsed.says_both and not any(parsed.fields[each].startswith("*") for each in (3, 5)):
        # Either day field may match, but some versions of the library say that both must.
        days = [(day, "*"), ("*", weekday)]
    if "," in day and "L" in day:  # The library understands L, the last day, only by itself.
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
    """Pick the library's locale, such as `de_DE`, for Django's active language, such as `de`."""
    wanted = translation.to_locale(translation.get_language() or "en-us")
    wanted = {"zh_Hant": "zh_TW"}.get(wanted, wanted)
    language = wanted.partition("_")[0]
    same_language = sorted(each.stem for each in catalogues.glob(f"{language}_*.mo"))
    return wanted if wanted in same_language else next(iter(same_language), "en_US")
