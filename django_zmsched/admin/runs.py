from typing import Any

from django.http import HttpRequest, HttpResponse

from ..models import Run
from ..reports import schedules
from .base import Pages, paged


class RunAdmin(Pages):
    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def listing(self, request: HttpRequest) -> dict[str, Any]:
        name, outcome = request.GET.get("name", "").strip(), request.GET.get("outcome", "")
        runs = schedules.history().order_by("-id")
        if name:
            runs = runs.filter(name=name).order_by("-scheduled_for")
        found, pager = paged(request, runs.filter(outcome=outcome) if outcome else runs)
        chosen = {"name": name, "outcome": outcome}
        return {"runs": found, "pager": pager, "outcomes": Run.Outcome.choices, **chosen}

    def detail(self, request: HttpRequest, row: Run) -> HttpResponse:
        return self.render(request, "run", title=row.name, run=row)
