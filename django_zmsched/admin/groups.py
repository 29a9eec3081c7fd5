from collections.abc import Mapping
from typing import Any

from django.db.models import Q
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.http import urlencode
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ..models import Batch, Job, LimitKey
from ..reports import groups, words
from ..store import db
from ..store.jobs import operations
from .base import PAGE_SIZE, Operation, Pages, paged


class BatchAdmin(Pages):
    def listing(self, request: HttpRequest) -> dict[str, Any]:
        batches = db.rows(Batch).defer("then_json", "on_failure_json").order_by("-id")
        found, pager = paged(request, batches)
        return {"rows": groups.progress(found), "pager": pager}

    def detail(self, request: HttpRequest, row: Batch) -> HttpResponse:
        failed = db.rows(Job).filter(batch_id=row.id, state__in=["dead", "cancelled"])
        shown = failed.only("name", "state", "reason", "error_type", "finished_at")
        return self.render(
            request,
            "batch",
            title=_("Batch %s") % row.id,
            progress=groups.progress([row])[0],
            failed=shown.order_by("-state")[:PAGE_SIZE],
        )

    def operations(self) -> Mapping[str, Operation]:
        return {"cancel": self._cancel}

    def _cancel(self, request: HttpRequest) -> HttpResponse | None:
        if not (batch := self.selected(request).first()):
            return self.gone(request)
        if "post" not in request.POST:
            text = _("Its unfinished jobs are cancelled, and its on_failure job is enqueued.")
            return self.confirm(request, _("Cancel the batch?"), text, _("Cancel its jobs"))
        unfinished = Q(batch_id=batch.id) & operations.APPLIES["cancel"]
        count = sum(operations.in_batches(operations.cancel, unfinished))
        text = ngettext("%s job was cancelled.", "%s jobs were cancelled.", count)
        text %= words.count(count)
        if count:
            self.log_change(request, batch, text)
        self.tell(request, count, text, _("All of its jobs had finished."))
        return None


class LimitAdmin(Pages):
    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def listing(self, request: HttpRequest) -> dict[str, Any]:
        return {"keys": groups.busiest_keys()}

    def detail(self, request: HttpRequest, row: LimitKey) -> HttpResponse:
        return HttpResponseRedirect(f"{self.url(model='job')}?{urlencode({'limit_key': row.key})}")
