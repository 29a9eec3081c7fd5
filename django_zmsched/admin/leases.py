from collections.abc import Mapping
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext as _

from ..models import Lease
from ..reports import leases
from ..reports.replicas import Cluster
from ..reports.rests import Rests
from ..store import db
from ..store.schedules import runs
from .base import Operation, Pages, paged


class LeaseAdmin(Pages):
    def listing(self, request: HttpRequest) -> dict[str, Any]:
        found, pager = paged(request, db.rows(Lease).order_by("key"))
        return {"rows": leases.holdings(found, db.now()), "pager": pager}

    def detail(self, request: HttpRequest, row: Lease) -> HttpResponse:
        return HttpResponseRedirect(self.url())

    def operations(self) -> Mapping[str, Operation]:
        return {"release": self._release}

    def _release(self, request: HttpRequest) -> HttpResponse | None:
        if not (lease := self.selected(request).first()):
            return self.gone(request)
        # Release only the holder and run that the user confirmed: the lease may have changed hands.
        holder = request.POST.get("holder", lease.holder)
        run = request.POST.get("run", runs.holding([lease])[lease.key])
        facts = {"name": lease.key, "holder": holder}
        sequel = Rests(Cluster.read()).after_release(lease) if run else ""
        if "post" not in request.POST:
            text = _("%(holder)s loses the lease on %(name)s.") % facts
            if run:
                text += f" {_('Its run is aborted, and cannot commit fenced work.')} {sequel}"
            title, seen = _("Release the lease?"), {"holder": holder, "run": run}
            return self.confirm(request, title, text.strip(), _("Release"), seen=seen)
        if released := runs.force_release(lease.key, holder, run):
            self.log_change(request, lease, _("Released from %(holder)s.") % facts)
        text = _("The lease on %(name)s is released.")
        late = _("The lease on %(name)s is no longer held by %(holder)s for that run.")
        self.tell(request, released, f"{text % facts} {sequel}".strip(), late % facts)
        return None
