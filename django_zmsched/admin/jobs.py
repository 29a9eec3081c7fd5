import json
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any

from django.contrib import messages
from django.core.exceptions import BadRequest
from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.http import urlencode
from django.utils.text import capfirst
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from .. import payloads
from ..common import values
from ..declare import registry
from ..exceptions import InvalidOption, InvalidPayload
from ..models import Job
from ..reports import jobs, queues, timeline, words
from ..reports.replicas import Cluster
from ..store import db
from ..store.jobs import operations
from .base import PAGE_SIZE, Operation, Pager, Pages, page_number, require, sees_data
from .forms import MoveForm

#: What each action asks, and what it logs.
_WORDS = {
    "run": (gettext_lazy("Run jobs now?"), gettext_lazy("Run now.")),
    "move": (gettext_lazy("Move jobs?"), gettext_lazy("Moved.")),
    "replay": (gettext_lazy("Replay jobs?"), gettext_lazy("Replayed.")),
    "cancel": (gettext_lazy("Cancel jobs?"), gettext_lazy("Cancelled.")),
}


def _filter(request: HttpRequest) -> jobs.Filter:
    try:
        typed = {each.name: request.GET.get(each.name, "") for each in fields(jobs.Filter)}
        return jobs.Filter(**{field: text for field, text in typed.items() if text.strip()})
    except ValueError as error:
        raise BadRequest(error) from None


def pretty(stored: str) -> str:
    try:
        return json.dumps(payloads.decode(stored), indent=2, ensure_ascii=False, default=str)
    except InvalidPayload:
        return stored


class JobAdmin(Pages):
    def get_urls(self) -> list[URLPattern]:
        return [self.route("dead/", self.dead_view, "dead"), *super().get_urls()]

    def listing(self, request: HttpRequest) -> dict[str, Any]:
        number, now = page_number(request), db.now()
        try:
            chosen = _filter(request)
            rows, tally = chosen.page(now, (number - 1) * PAGE_SIZE, PAGE_SIZE)
        except BadRequest as error:
            self.message_user(request, f"{capfirst(str(error))}.", messages.ERROR)
            chosen, rows, tally = jobs.Filter(), [], words.Tally()
        return {
            "filter": chosen,
            "rows": [(job, timeline.standing(job, now)) for job in rows],
            "tally": tally,
            "pager": Pager(number, tally.capped or tally.number > number * PAGE_SIZE),
            "states": ["pending", *jobs.STAGES, "retrying", *Job.State.values[1:]],
            "names": sorted(registry.project().jobs)[:500],
            "queues": sorted(queues.known()),
            "narrowed": {
                field: value
                for field, value in chosen.given.items()
                if field not in ("q", "state", "name", "queue")
            },
        }

    def dead_view(self, request: HttpRequest) -> HttpResponse:
        require(self.has_view_or_change_permission(request))
        return self.render(request, "dead", title=_("Dead jobs"), groups=jobs.dead_groups())

    def detail(self, request: HttpRequest, row: Job) -> HttpResponse:
        cluster = Cluster.read()
        stored = {
            _("Payload"): row.payload_json,
            _("Result"): row.result_json,
            _("Metadata"): row.metadata_json,
        }
        return self.render(
            request,
            "job",
            title=row.name,
            job=row,
            progress=row.progress,
            standing=timeline.standing(row, cluster.now),
            explanation=timeline.explain(row, cluster),
            entries=timeline.entries(row),
            data={k: pretty(v) for k, v in stored.items() if v and sees_data(request)},
        )

    def operations(self) -> Mapping[str, Operation]:
        return {
            "run": partial(self._act, "run", operations.hurry),
            "move": self._move,
            "replay": partial(self._act, "replay", operations.replay),
            "cancel": self._cancel,
            "pause_queue": partial(self._pause_queue, True),
            "resume_queue": partial(self._pause_queue, False),
        }

    def _cancel(self, request: HttpRequest) -> HttpResponse | None:
        # It cannot be undone, so it asks even about one job.
        if "post" not in request.POST:
            return self._ask("cancel", request)
        return self._act("cancel", operations.cancel, request)

    def _move(self, request: HttpRequest) -> HttpResponse | None:
        form = MoveForm(request.POST if "due_at" in request.POST else None)
        if not form.is_valid():
            return self._ask("move", request, form)
        expiring: set[Job] = set()
        move = partial(operations.move, due_at=form.cleaned_data["due_at"], expiring=expiring)
        response = self._act("move", move, request)
        if expiring:
            self.message_user(request, jobs.left_unmoved(expiring), messages.WARNING)
        return response

    def _ask(self, action: str, request: HttpRequest, form: Any = None) -> HttpResponse | None:
        if _across(request):
            chosen = _filter(request)
            text = _(
                "This applies to every job that matches, on all pages: %(tally)s (%(filter)s)."
            )
            text %= {
                "tally": chosen.page(db.now(), 0, 0)[1],
                "filter": ", ".join(map("=".join, chosen.given.items())) or _("no filter"),
            }
        elif count := self.selected(request).count():
            text = ngettext("This applies to %s job.", "This applies to %s jobs.", count) % count
        else:
            self.message_user(request, _("Select some jobs first."), messages.WARNING)
            return None
        return self.confirm(request, str(_WORDS[action][0]), text, _("Confirm"), form)

    def _act(
        self, action: str, change: Callable[[Q], int], request: HttpRequest
    ) -> HttpResponse | None:
        logged, applies = _WORDS[action][1], operations.APPLIES[action]
        changed = 0
        if _across(request) and "post" in request.POST:
            chosen = _filter(request)
            try:
                for count in operations.in_batches(change, chosen.which(db.now()) & applies):
                    changed += count
            finally:  # The batches before a failure have been committed.
                what = _("%(count)s jobs matching ?%(filter)s")
                what %= {"count": changed, "filter": urlencode(chosen.given)}
                self.log_other(request, what, str(logged))
        elif not _across(request) and (rows := list(self.selected(request).only("name"))):
            for job in rows:
                if change(Q(pk=job.pk)):
                    changed += 1
                    self.log_change(request, job, str(logged))
        else:
            return self._ask(action, request)
        text = ngettext("%s job was changed.", "%s jobs were changed.", changed)
        unchanged = _("No job was changed: the action does not apply to them.")
        self.tell(request, changed, f"{logged} {text % words.count(changed)}", unchanged)
        return None

    def _pause_queue(self, pause: bool, request: HttpRequest) -> None:
        try:
            name = values.queue(request.POST.get("queue", ""), "queue")
        except InvalidOption as error:
            raise BadRequest(error) from None
        text = (_("Queue %s is paused.") if pause else _("Queue %s is resumed.")) % name
        if changed := (operations.pause_queue if pause else operations.resume_queue)(name):
            self.log_other(request, _("Queue %s") % name, text)
        self.tell(request, changed, text, _("Queue %s was already so.") % name)


def _across(request: HttpRequest) -> bool:
    return request.POST.get("select_across") == "1"
