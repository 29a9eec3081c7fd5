from collections.abc import Mapping
from functools import partial
from typing import Any

from django.contrib.admin.utils import unquote
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils.translation import gettext as _

from ..models import Schedule
from ..reports import runs, words
from ..reports.jobs import containing
from ..reports.replicas import Cluster
from ..reports.schedules import Summary, rows
from ..store.schedules import cursors, definitions
from .base import ModelAdmin, Operation, Pages, paged, require, sees_data
from .forms import CATCH_UP, OVERLAP, ScheduleForm, key_of
from .runs import how_job_stands


class ScheduleAdmin(Pages):
    def has_add_permission(self, request: HttpRequest) -> bool:
        return ModelAdmin.has_add_permission(self, request)

    def get_urls(self) -> list[URLPattern]:
        return [
            self.route("add/", self.add_view, "add"),
            self.route("<path:object_id>/delete/", self.delete_view, "delete"),
            *super().get_urls(),
        ]

    def listing(self, request: HttpRequest) -> dict[str, Any]:
        cluster, search = Cluster.read(), request.GET.get("q", "").strip()
        matching = rows().filter(containing("name", search)) if search else rows()
        if name := request.GET.get("name"):  # A link to one schedule lists no other.
            matching, search = rows().filter(name=name), name
        found, pager = paged(request, matching)
        return {
            "q": search,
            "rows": Summary.of_each(found, cluster),
            "pager": pager,
            "local": [(*pair, count) for pair, count in cluster.local_schedules.items()],
            "may_add": self.has_add_permission(request),
        }

    def detail(self, request: HttpRequest, row: Schedule) -> HttpResponse:
        editable = row.stored and self.has_change_permission(request)
        require(editable or request.method != "POST")
        shows_payload = row.job_name and sees_data(request)
        summary = Summary(row, cluster := Cluster.read())
        context = {
            "title": row.name,
            "schedule": summary,
            "stories": runs.stories(summary.runs),
            "job_stands": how_job_stands(request, summary.link, cluster),
            "payload": words.pretty(row.payload_json) if shows_payload else "",
            "catch_up": dict(CATCH_UP).get(row.catch_up, row.catch_up),
            "overlap": dict(OVERLAP).get(summary.overlap, summary.overlap),
            "may_delete": row.stored and self.has_delete_permission(request),
        }
        if editable:
            return self._edit(request, row, "schedule", context)
        return self.render(request, "schedule", **context)

    def add_view(
        self, request: HttpRequest, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        require(self.has_add_permission(request))
        return self._edit(request, None, "schedule_add", {"title": _("Add a schedule")})

    def _edit(
        self, request: HttpRequest, row: Schedule | None, template: str, context: dict[str, Any]
    ) -> HttpResponse:
        form = ScheduleForm(request.POST or None, row, sees_data=sees_data(request))
        if form.is_valid() and "_preview" in request.POST:
            return self.render(request, template, form=form, preview=form.preview(), **context)
        if not (form.is_valid() and (saved := form.save())):
            return self.render(request, template, form=form, **context)
        if row:
            self.log_change(request, saved, [{"changed": {"fields": form.changed_data}}])
        else:
            self.log_addition(request, saved, [{"added": {}}])
        self.tell(request, True, _("Schedule %s was saved.") % saved.name)
        return HttpResponseRedirect(self.url_if_allowed(request, saved))

    def delete_view(
        self, request: HttpRequest, object_id: str, extra_context: Any = None
    ) -> HttpResponse:
        require(self.has_delete_permission(request))
        if not (row := self.get_object(request, unquote(object_id))):
            return self.gone(request)
        require(row.stored)
        if request.method != "POST":
            text = _("%s will fire no more. Its history and its jobs stay.") % row.name
            title, back = _("Delete the schedule?"), self.url_if_allowed(request, row)
            context = {"title": title, "text": text, "button": _("Delete"), "back": back}
            return self.render(request, "confirm", **context)
        if definitions.remove([row.job_name], key_of(row)):
            self.log_deletions(request, [row])  # type: ignore[arg-type]
        self.tell(request, True, _("Schedule %s was deleted.") % row.name)
        return HttpResponseRedirect(self.url_if_allowed(request))

    def operations(self) -> Mapping[str, Operation]:
        return {
            "pause": partial(self._pause, True),
            "resume": partial(self._pause, False),
            "run": self._run,
        }

    def _pause(self, paused: bool, request: HttpRequest) -> None:
        text = _("Schedule %s is paused.") if paused else _("Schedule %s is resumed.")
        for row in self.selected(request):
            if changed := cursors.set_paused(row.name, paused):
                self.log_change(request, row, _("Paused.") if paused else _("Resumed."))
            self.tell(request, changed, text % row, _("Schedule %s was already so.") % row)

    def _run(self, request: HttpRequest) -> None:
        cluster = Cluster.read()
        for row in self.selected(request):
            summary = Summary(row, cluster)
            if asked := summary.runnable and cursors.request_run(row.name):
                self.log_change(request, row, _("Run now."))
            refusal = _("Schedule %s cannot run.") % row + " " + summary.explanation
            text = summary.answer_to_request() if asked else refusal
            self.tell(request, asked and not summary.obstacle, text, text)
