from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from ..models import Run
from ..reports import runs
from .base import Pages, paged


class RunAdmin(Pages):
    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def listing(self, request: HttpRequest) -> dict[str, Any]:
        name, outcome = request.GET.get("name", "").strip(), request.GET.get("outcome", "")
        found, pager = paged(request, runs.search(name, outcome))
        outcomes = [*Run.Outcome.values, *runs.OF_JOBS]
        chosen = {"name": name, "outcome": outcome}
        return {"runs": found, "pager": pager, "outcomes": outcomes, **chosen}

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return runs.history().defer(None)

    def detail(self, request: HttpRequest, row: Run) -> HttpResponse:
        return self.render(request, "run", title=row.name, run=row)
