from argparse import Namespace

from django.core.exceptions import ImproperlyConfigured

from ... import conf, encryption
from ...declare import registry
from ...reports import words
from ...store import rekeying
from .output import Answer, with_progress

_MOST_NAMED = 10


def rekey(options: Namespace) -> Answer:
    # With a wrong setting or declaration, we could miss a job that is meant to be encrypted.
    registry.load(None)
    if not conf.settings().encryption_keys:
        raise ImproperlyConfigured('rekey needs a key in ZMSCHED["ENCRYPTION_KEYS"]')
    report, first = rekeying.Report(), encryption.fingerprints()[0]
    read = sum(with_progress(rekeying.rekey(report), rekeying.count(), options.stderr))
    lines = [f"Rewrote {words.count(report.rewritten)} of {_rows(read)} under the key {first}."]
    if report.busy:
        lines.append(f"{_rows(report.busy)} stayed running or locked. Run rekey again.")
    for key, count in report.lacking.items():
        lines.append(f"{_rows(count)} cannot be read without the key {key}.")
    if damaged := [*dict.fromkeys(report.damaged)]:
        lines.append(f"{_rows(len(damaged))} had damaged text: {', '.join(damaged[:_MOST_NAMED])}.")
    # Damage does not count, since no key would cure it.
    is_complete = not (report.busy or report.lacking)
    if is_complete:
        lines.append("Nothing that is stored needs another key.")
    data = {"changed": report.rewritten, "busy": report.busy, "lacking": report.lacking}
    return Answer({**data, "damaged": damaged, "text": " ".join(lines)}, lines, is_complete)


def _rows(count: int) -> str:
    return f"{words.count(count)} row{'s' * (count != 1)}"
