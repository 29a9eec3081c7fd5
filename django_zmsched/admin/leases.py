from collections.abc import Mapping
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext as _

from ..models import Lease
from ..reports.schedules import lease_state
from ..store import db
from ..store.schedules import runs
from .base import Operation, Pages, paged


class LeaseAdmin(Pages):
    def listing(self, request: HttpRequest) -> dict[str, Any]:
        found, pager = paged(request, db.rows(Lease).order_by("key"))
        now = db.now()
        rows = [(lease, lease_state(lease, now), lease.expires_at - now) for lease in found]
        return {"rows": rows, "pager": pager}

    def detail(self, request: HttpRequest, row: Lease) -> HttpResponse:
        return HttpResponseRedirect(self.url())

    def operations(self) -> Mapping[str, Operation]:
        return {"release": self._release}

    def _release(self, request: HttpRequest) -> HttpResponse | None:
        if not (lease := self.selected(request).first()):
            return self.gone(request)
        # The holder whom the operator saw, and not whoever has taken the lease since.
        facts = {"name": lease.key, "holder": request.POST.get("holder", lease.holder)}
        if "post" not in request.POST:
            text = _(
                "%(holder)s loses the lease on %(name)s. Its run is aborted and cannot commit "
                "fenced work, and another replica may start the next instant."
            )
            return self.confirm(request, _("Release the lease?"), text % facts, _("Release"))
        if released := runs.force_release(lease.key, facts["holder"]):
            self.log_change(request, lease, _("Released from %(holder)s.") % facts)
        text = _("The lease on %(name)s is released.")
        late = _("The lease on %(name)s is no longer held by %(holder)s.")
        self.tell(request, released, text % facts, late % facts)
        return None
