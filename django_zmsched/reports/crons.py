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
    # Normalise the fields first: the library misreads `*/90`, and lacks some of our syntax.
    second, minute, hour, day, month, weekday = parsed.plain_fields()
    days = [(day, weekday)]
    if not parsed.says_both and not any(parsed.fields[each].startswith("*") for each in (3, 5)):
        # Cron fires if the day of the month or the weekday matches, but some versions of the
        # library say that both must. So describe the two separately.
        days = [(day, "*"), ("*", weekday)]
    if "," in day and "L" in day:  # The library cannot read L (the last day) inside a list.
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
        return ""  # The description is optional, and the expression is shown anyway.
    return _("; or: ").join(described)


def _nearest_locale(catalogues: Path) -> str:
    """Pick the library's locale, such as `de_DE`, for Django's active language, such as `de`."""
    wanted = translation.to_locale(translation.get_language() or "en-us")
    wanted = {"zh_Hant": "zh_TW"}.get(wanted, wanted)
    language = wanted.partition("_")[0]
    same_language = sorted(each.stem for each in catalogues.glob(f"{language}_*.mo"))
    return wanted if wanted in same_language else next(iter(same_language), "en_US")
