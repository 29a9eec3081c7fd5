"""Implements the admin's actions on jobs: Run now, Move, Replay and Cancel.

A confirmed action changes only the jobs that the confirmation page counted, even if more jobs have
come to match the filter since.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from django.core.exceptions import BadRequest
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.http import urlencode
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from ..models import Job
from ..reports import jobs, words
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
        "limit_key": _("limit"),
    }
    return {field: f"{labels[field]}: {value}" for field, value in chosen.given.items()}


def will_be_aborted(running: int) -> str:
    text = ngettext(
        "%s job is running, and will be aborted.",
        "%s jobs are running, and will be aborted.",
        running,
    )
    return text % words.count(running)


@dataclass
class Action:
    pages: Pages
    name: str
    request: HttpRequest

    def __post_init__(self) -> None:
        self._across = self.request.POST.get("select_across") == "1"
        self._confirmed = "post" in self.request.POST
        self._applies = operations.APPLIES[self.name]

    def answer(self) -> HttpResponse | None:
        if self.name == "move":
            return self._move()
        # Cancelling cannot be undone, so it needs confirmation even for a single job.
        asks = not self._confirmed and (self._across or self.name == "cancel" or self._how_early())
        if asks or self._has_started_since():
            return self._ask()
        change = {"run": operations.hurry, "replay": operations.replay, "cancel": operations.cancel}
        self._act(change[self.name])
        return None

    def _has_started_since(self) -> bool:
        """Whether a job has started since the confirmation page said that none would be aborted."""
        post = self.request.POST
        asked = (memos.read(post.get("asked", "")) or "") if post.get("aborts") == "0" else ""
        return bool(asked and self._aborts(asked.split()))

    def _aborts(self, ids: list[str]) -> int:
        if self.name not in ("move", "cancel"):
            return 0
        running = db.rows(Job).filter(state="running").values_list("pk", flat=True)
        return len({id.hex for id in running}.intersection(ids))

    def _move(self) -> HttpResponse | None:
        post = self.request.POST
        form = MoveForm(post if "due_at" in post else None, label_suffix="")
        asks = not form.is_valid() or (self._across and not self._confirmed)
        if asks or self._has_started_since():
            return self._ask(form)
        due_at, now = form.cleaned_data["due_at"], db.now()
        if due_at <= now and post.get("past") != due_at.isoformat():
            warning = _("That date was %s, so the jobs will run at once. Confirm again to do so.")
            return self._ask(form, warning % words.relative(due_at, now), past=due_at.isoformat())
        expiring: set[Job] = set()
        self._act(partial(operations.move, due_at=due_at, expiring=expiring), expiring)
        return None

    def _chosen(self) -> QuerySet[Job]:
        if not self._across:
            return self.pages.selected(self.request).filter(self._applies)
        return db.rows(Job).filter(filter_of(self.request).which(db.now()), self._applies)

    def _ids(self) -> list[str]:
        """Return the ids of the jobs to act on. If that fails, warn the user and return []."""
        if key := self.request.POST.get("asked"):
            if not (kept := memos.read(key)):
                self.pages.warn(self.request, _("The question is too old. Nothing was changed."))
            return kept.split() if kept else []
        ids = self._chosen().values_list("pk", flat=True)
        if ids[: MOST + 1].count() <= MOST:
            if not (found := sorted(id.hex for id in ids[:MOST])):
                self._say_none_applies()
            return found
        text = _(
            "%(count)s jobs match, and the admin changes %(most)s at a time. Narrow the list, or "
            "use manage.py zmsched %(action)s --all."
        )
        facts = {"count": words.count(ids.count()), "most": words.count(MOST), "action": self.name}
        self.pages.warn(self.request, text % facts)
        return []

    def _ask(self, form: Any = None, warning: str = "", **seen: str) -> HttpResponse | None:
        if not (ids := self._ids()):
            return None
        text = ngettext("This applies to %s job.", "This applies to %s jobs.", len(ids))
        text %= words.count(len(ids))
        if self._across:
            given = ", ".join(describe_filter(filter_of(self.request)).values()) or _("no filter")
            across = _("That is every job that matches (%s), and none that comes later.")
            text += " " + across % given
        named = db.rows(Job).filter(pk__in=ids[:_NAMED]).defer("payload_json").order_by("pk")
        more, aborts = len(ids) - _NAMED, self._aborts(ids)
        asked = self.request.POST.get("asked") or memos.keep(" ".join(ids))
        warnings = [will_be_aborted(aborts) if aborts else "", self._how_early(), warning]
        return self.pages.confirm(
            self.request,
            str(_WORDS[self.name][0]),
            text,
            _("Confirm"),
            seen={"asked": asked, "aborts": str(aborts), **seen},
            form=form,
            jobs=[(job, jobs.standing(job, db.now())) for job in named],
            more=_("and %s more") % words.count(more) if more > 0 else "",
            warnings=[each for each in warnings if each],
        )

    def _how_early(self) -> str:
        return jobs.how_early(self._chosen(), db.now()) if self.name == "run" else ""

    def _act(self, change: Callable[[Q], int], expiring: set[Job] | None = None) -> None:
        if not (ids := self._ids()):
            return
        logged = str(_WORDS[self.name][1])
        changed = (self._change_all if self._across else self._change_each)(ids, change, logged)
        text = ngettext("%s job was changed.", "%s jobs were changed.", changed)
        if changed:
            self.pages.tell(self.request, True, f"{logged} {text % words.count(changed)}")
        if expiring:
            self.pages.warn(self.request, jobs.left_unmoved(expiring))
        if left := len(ids) - changed - len(expiring or ()):
            text = ngettext(
                "%s job was left, because it had changed meanwhile.",
                "%s jobs were left, because they had changed meanwhile.",
                left,
            )
            self.pages.warn(self.request, text % words.count(left))

    def _change_each(self, ids: list[str], change: Callable[[Q], int], logged: str) -> int:
        changed = 0
        for job in db.rows(Job).filter(pk__in=ids).only("name").order_by("pk"):
            if change(Q(pk=job.pk)):
                changed += 1
                self.pages.log_change(self.request, job, logged)
        return changed

    def _change_all(self, ids: list[str], change: Callable[[Q], int], logged: str) -> int:
        chosen, changed = filter_of(self.request), 0
        which = chosen.which(db.now()) & self._applies
        try:
            for some in db.slices(ids):
                changed += change(which & Q(pk__in=some))
        finally:  # Log even after a failure, since the earlier batches have been committed.
            what = _("%(count)s jobs matching ?%(filter)s")
            what %= {"count": changed, "filter": urlencode(chosen.given)}
            self.pages.log_other(self.request, what, logged)
        return changed

    def _say_none_applies(self) -> None:
        nothing = not (self._across or self.pages.selected(self.request).exists())
        unchanged = _("No job was changed: the action does not apply to them.")
        self.pages.warn(self.request, _("Select some jobs first.") if nothing else unchanged)
