"""Implements the admin's actions on jobs: Run now, Move, Replay and Cancel.

A confirmed action changes only the jobs that its question counted, and only as the question showed
them. So a question about one sleep of a workflow cannot end the next.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from functools import partial
from uuid import UUID

from django.core.exceptions import BadRequest
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.http import urlencode
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from ..models import Job
from ..reports import jobs, timeline, words
from ..reports.consequences import Account, Forecast
from ..reports.replicas import Cluster
from ..store import db, memos
from ..store.jobs import operations
from .base import Pages
from .job_forms import MoveForm

#: One action takes on at most this many jobs, since it has to finish within its request.
MOST = 100_000
_NAMED = 10
#: Each action has a question to confirm it, and a message for the admin's log.
_WORDS = {
    "run": (gettext_lazy("Run jobs now?"), gettext_lazy("Run now.")),
    "move": (gettext_lazy("Move jobs?"), gettext_lazy("Moved.")),
    "replay": (gettext_lazy("Replay jobs?"), gettext_lazy("Replayed.")),
    "cancel": (gettext_lazy("Cancel jobs?"), gettext_lazy("Cancelled.")),
}
ACTIONS = tuple(_WORDS)
#: Maps each job's id, in hex, to a checksum of where the job stands.
Marks = dict[str, str]


def filter_of(request: HttpRequest) -> jobs.Filter:
    try:
        typed = {each.name: request.GET.get(each.name, "") for each in fields(jobs.Filter)}
        return jobs.Filter(partly=True, **{k: text for k, text in typed.items() if text.strip()})
    except ValueError as error:
        raise BadRequest(error) from None


def describe_filter(chosen: jobs.Filter) -> dict[str, str]:
    labels = {
        "q": _("search"),
        "state": _("state"),
        "name": _("name"),
        "queue": _("queue"),
        "error": _("error"),
        "batch": _("batch"),
        "parent": _("parent"),
        "limit_key": _("limit"),
    }
    return {field: f"{labels[field]}: {value}" for field, value in chosen.given.items()}


def marks_of(action: str, chosen: QuerySet[Job]) -> Marks:
    """Return a checksum for each job, which changes when a question about it is out of date."""
    places: dict[UUID, object]
    if action in ("run", "replay"):  # These are about one wait or one death.
        places = dict(chosen.values_list("pk", "token"))
    else:
        # A retry does not count here, or a job that fails every second could never be moved.
        rows = chosen.values_list("pk", "due_at", "checkpoints", "waits_for", "next_attempt_at")
        places = {id: [*place, waits and until] for id, *place, waits, until in rows}
    return {id.hex: f"{zlib.crc32(repr(place).encode()):x}" for id, place in places.items()}


@dataclass
class Action:
    pages: Pages
    name: str
    request: HttpRequest

    def __post_init__(self) -> None:
        self._post = self.request.POST
        self._across = self._post.get("select_across") == "1"
        self._applies = operations.APPLIES[self.name]
        self._form = None
        if self.name == "move":
            self._form = MoveForm(self._post if "due_at" in self._post else None, label_suffix="")
        self._due_at: datetime | None = None
        if self._form and self._form.is_valid():
            self._due_at = self._form.cleaned_data["due_at"]

    def answer(self) -> HttpResponse | None:
        if not (shown := self._shown()):
            return None
        present = self._present(shown) if "asked" in self._post else shown
        moved_on = sum(shown[id] != mark for id, mark in present.items())
        forecast = Forecast(
            self.name, (Q(pk__in=ids) for ids in db.slices([*present])), self._due_at
        )
        if present and self._needs_question(forecast, moved_on):
            return self._ask(present, forecast, moved_on)
        self._act(shown)
        return None

    def _needs_question(self, forecast: Forecast, moved_on: int) -> bool:
        if self._form and not self._due_at:
            return True
        if forecast.past and self._post.get("past") != str(forecast.past):
            return True
        if "post" not in self._post:  # Cancelling cannot be undone, so it always needs a question.
            return self._across or self.name == "cancel" or bool(forecast.warnings)
        # Ask again only once, since among many jobs one has always moved on.
        is_outdated = moved_on and "again" not in self._post
        return bool(is_outdated or (forecast.running and self._post.get("running") == "0"))

    def _shown(self) -> Marks:
        """Return the jobs to act on, as the question showed them. If there are none, say why."""
        if key := self._post.get("asked"):
            if not (kept := memos.read(key)):
                self.pages.warn(self.request, _("The question is too old. Nothing was changed."))
            return {each[:32]: each[32:] for each in (kept or "").split()}
        chosen = self.pages.selected(self.request)
        if self._across:
            chosen = db.rows(Job).filter(filter_of(self.request).which(db.now()))
        chosen = chosen.filter(self._applies)
        if chosen[: MOST + 1].count() <= MOST:
            if not (found := marks_of(self.name, chosen[:MOST])):
                self._say_none_applies()
            return dict(sorted(found.items()))
        text = _(
            "%(count)s jobs match, and the admin changes %(most)s at a time. Narrow the list, or "
            "use manage.py zmsched %(action)s --all."
        )
        facts = {"count": words.count(chosen.count()), "most": words.count(MOST)}
        self.pages.warn(self.request, text % {**facts, "action": self.name})
        return {}

    def _present(self, shown: Marks) -> Marks:
        """Return the present marks of those jobs to which the action still applies."""
        applying = db.rows(Job).filter(self._applies).order_by("pk")
        found: Marks = {}
        for ids in db.slices([*shown]):
            found |= marks_of(self.name, applying.filter(pk__in=ids))
        return found

    def _ask(self, marks: Marks, forecast: Forecast, moved_on: int) -> HttpResponse:
        text = ngettext("This applies to %s job.", "This applies to %s jobs.", len(marks))
        text %= words.count(len(marks))
        if self._across:
            given = ", ".join(describe_filter(filter_of(self.request)).values()) or _("no filter")
            across = _("That is every job that matches (%s), and none that comes later.")
            text += " " + across % given
        warnings, cluster, more = forecast.effects, Cluster.read(), len(marks) - _NAMED
        asked = memos.keep(" ".join(id + mark for id, mark in marks.items()))
        seen = {"asked": asked, "running": str(len(forecast.running))}
        if forecast.past:
            warnings.append(_("Confirm again to use a date that has passed."))
            seen["past"] = str(forecast.past)
        if moved_on:
            warning = ngettext(
                "Nothing was changed, because %s job has moved on since you were asked.",
                "Nothing was changed, because %s jobs have moved on since you were asked.",
                moved_on,
            )
            warnings.insert(0, warning % words.count(moved_on))
            seen["again"] = "1"
        named = db.rows(Job).filter(pk__in=[*marks][:_NAMED]).defer("payload_json").order_by("pk")
        explain = partial(timeline.explain, cluster=cluster, with_message=False)
        return self.pages.confirm(
            self.request,
            str(_WORDS[self.name][0]),
            text,
            _("Confirm"),
            seen=seen,
            form=self._form,
            jobs=[(job, jobs.standing(job, cluster.now), explain(job)) for job in named],
            more=_("and %s more") % words.count(more) if more > 0 else "",
            warnings=warnings,
        )

    def _act(self, shown: Marks) -> None:
        account, left = Account(), set(shown)
        logged, which = str(_WORDS[self.name][1]), self._applies
        if self._across:
            which &= filter_of(self.request).which(db.now())
        try:
            for ids in db.slices([*shown]):
                account.add(changed := self._change(which, ids, shown))
                left -= {id.hex for id in (*changed.asked, *changed.relatives)}
        finally:  # Log even after a failure, since the earlier batches have been committed.
            self._log(sorted(shown.keys() - left), account)
        text = ngettext("%s job was changed.", "%s jobs were changed.", account.changed)
        if account.changed:
            text = " ".join([logged, text % words.count(account.changed), *account.details])
            self.pages.tell(self.request, True, text)
        if account.expiring:
            self.pages.warn(self.request, account.left_unmoved)
        if count := len(left) - len(account.expiring):
            text = ngettext(
                "%s job was left, because it had changed meanwhile.",
                "%s jobs were left, because they had changed meanwhile.",
                count,
            )
            self.pages.warn(self.request, text % words.count(count))

    @db.transactional
    def _change(self, which: Q, ids: Sequence[str], shown: Marks) -> operations.Changed:
        # A cancel ends the job wherever it has got to. Otherwise nobody could stop a fast workflow.
        if self.name == "cancel":
            return operations.cancel(which & Q(pk__in=ids))
        locked = db.rows(Job).filter(which, pk__in=ids).select_for_update().order_by("pk")
        same = [id for id, mark in marks_of(self.name, locked).items() if mark == shown[id]]
        if self._due_at:
            return operations.move(Q(pk__in=same), self._due_at, leaves_expiring=True)
        return (operations.hurry if self.name == "run" else operations.replay)(Q(pk__in=same))

    def _log(self, ids: list[str], account: Account) -> None:
        logged = str(_WORDS[self.name][1])
        message = " ".join([logged, *account.details])
        if self._across:
            facts = {"count": account.changed, "filter": urlencode(filter_of(self.request).given)}
            what = _("%(count)s jobs matching ?%(filter)s") % facts
            self.pages.log_other(self.request, what, message)
            return
        if len(ids) > 1 and account.details:  # The details are about all the jobs together.
            total = _("The action changed %s jobs.") % words.count(account.changed)
            message = " ".join([logged, total, *account.details])
        for job in db.rows(Job).filter(pk__in=ids).only("name").order_by("pk"):
            self.pages.log_change(self.request, job, message)

    def _say_none_applies(self) -> None:
        nothing = not (self._across or self.pages.selected(self.request).exists())
        unchanged = _("No job was changed: the action does not apply to them.")
        self.pages.warn(self.request, _("Select some jobs first.") if nothing else unchanged)
