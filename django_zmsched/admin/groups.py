from collections.abc import Mapping
from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ..models import Job
from ..models.jobs import FAILED
from ..reports import groups, words
from ..reports.consequences import Account, Forecast
from ..store import db
from ..store.jobs import operations
from .base import PAGE_SIZE, Operation, Pages, paged


class BatchAdmin(Pages):
    def listing(self, request: HttpRequest) -> dict[str, Any]:
        search, state = (request.GET.get(each, "").strip() for each in ("q", "state"))
        batches = groups.batches(search, state.lower()).defer("then_json", "on_failure_json")
        found, pager = paged(request, batches)
        chosen = {"q": search, "state": state.lower(), "states": ("open", "done", "failed")}
        return {"rows": groups.progress(found), "pager": pager, **chosen}

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return groups.batches()

    def detail(self, request: HttpRequest, row: Any) -> HttpResponse:
        failed = row.jobs.filter(state__in=FAILED)
        shown = failed.only("name", "state", "reason", "error_type", "finished_at")
        [progress] = groups.progress([row])
        return self.render(
            request,
            "batch",
            title=_("Batch of %s") % row.job_name if row.job_name else _("Batch"),
            progress=progress,
            failed=shown.order_by("-state")[:PAGE_SIZE],
            unlisted=max(0, progress.states["dead"] + progress.states["cancelled"] - PAGE_SIZE),
        )

    def operations(self) -> Mapping[str, Operation]:
        return {"cancel": self._cancel}

    def _cancel(self, request: HttpRequest) -> HttpResponse | None:
        if not (batch := self.selected(request).first()):
            return self.gone(request)
        own = operations.cancellable_members(batch.id)
        forecast = Forecast("cancel", [own])
        if "post" not in request.POST or (forecast.running and request.POST.get("running") == "0"):
            return self._ask(request, groups.batches(str(batch.pk)).get(), forecast)
        account = Account()
        count = sum(map(account.add, operations.in_batches(operations.cancel, own)))
        text = ngettext("%s job was cancelled.", "%s jobs were cancelled.", count)
        text = " ".join([text % words.count(count), *account.details])
        if count:
            self.log_change(request, batch, text)
        left = _left_running(batch.jobs.filter(operations.APPLIES["cancel"]).count())
        otherwise = left or _("All of its jobs had finished.")
        self.tell(request, count, f"{text} {left}".strip(), otherwise)
        return None

    def _ask(self, request: HttpRequest, batch: Any, forecast: Forecast) -> HttpResponse:
        [progress] = groups.progress([batch])
        text = _("Batch %(id)s of %(name)s has %(count)s of %(total)s unfinished, to be cancelled.")
        own = db.rows(Job).filter(operations.cancellable_members(batch.id))
        counts = {"count": words.count(count := own.count()), "total": words.count(batch.total)}
        text %= {"id": batch.pk, "name": batch.job_name or "?", **counts}
        callback = groups.callback_name(batch.on_failure_json) if batch.state == "open" else ""
        then = _("Then %s is enqueued.") % callback if callback else _("No callback is enqueued.")
        return self.confirm(
            request,
            _("Cancel the batch?"),
            f"{text} {then}",
            _("Cancel its jobs"),
            seen={"running": str(len(forecast.running))},
            warnings=[
                *forecast.effects,
                *filter(None, [_left_running(progress.unfinished - count)]),
            ],
        )


def _left_running(count: int) -> str:
    text = ngettext(
        "%s job goes on, since somebody else has asked for it too.",
        "%s jobs go on, since somebody else has asked for them too.",
        count,
    )
    return text % words.count(count) if count > 0 else ""
