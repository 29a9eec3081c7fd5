from argparse import Namespace

from django.core.exceptions import ImproperlyConfigured

from ... import encryption
from ...declare import registry
from ...reports import words
from ...store import rekeying
from .output import Answer, counted_rows, with_progress

_MOST_NAMED = 10


def rekey(options: Namespace) -> Answer:
    # With a wrong setting or declaration, we could miss a job that is meant to be encrypted.
    registry.load(None)
    if not (fingerprints := encryption.fingerprints()):
        raise ImproperlyConfigured('rekey needs a key in ZMSCHED["ENCRYPTION_KEYS"]')
    report, first = rekeying.Report(), fingerprints[0]
    read = sum(with_progress(rekeying.rekey(report), rekeying.count(), options.stderr))
    lines = [
        f"Rewrote {words.count(report.rewritten)} of {counted_rows(read)} under the key {first}."
    ]
    if report.busy:
        lines.append(f"{counted_rows(report.busy)} stayed running or locked. Run rekey again.")
    for key, count in report.lacking.items():
        lines.append(f"{counted_rows(count)} cannot be read without the key {key}.")
    if damaged := [*dict.fromkeys(report.damaged)]:
        lines.append(
            f"{counted_rows(len(damaged))} had damaged text: {', '.join(damaged[:_MOST_NAMED])}."
        )
    # Damage does not count, since no key would cure it.
    is_complete = not (report.busy or report.lacking)
    if is_complete:
        lines.append("Nothing that is stored needs another key.")
    data = {"changed": report.rewritten, "busy": report.busy, "lacking": report.lacking}
    return Answer({**data, "damaged": damaged, "text": " ".join(lines)}, lines, is_complete)
