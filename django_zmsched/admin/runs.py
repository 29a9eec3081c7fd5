from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from ..models import Job, Run
from ..reports import access, runs, timeline
from ..reports.replicas import Cluster
from ..store import db
from .base import Pages, paged, sees_data


def how_job_stands(request: HttpRequest, link: runs.Link | None, cluster: Cluster) -> str:
    """Explain the state of a linked job as its own page does, to a user who may open that page."""
    if not (link and link.model == "job" and access.may_see(request.user, "job")):
        return ""
    job = db.rows(Job).filter(pk=link.id).defer("payload_json").first()
    return timeline.explain(job, cluster, with_message=sees_data(request)) if job else ""


class RunAdmin(Pages):
    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def listing(self, request: HttpRequest) -> dict[str, Any]:
        name, outcome = request.GET.get("name", "").strip(), request.GET.get("outcome", "")
        found, pager = paged(request, runs.search(name, outcome))
        outcomes = [*Run.Outcome.values, *runs.OF_JOBS]
        chosen = {"name": name, "outcome": outcome}
        return {"stories": runs.stories(found), "pager": pager, "outcomes": outcomes, **chosen}

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return runs.history().defer(None)

    def detail(self, request: HttpRequest, row: Run) -> HttpResponse:
        [story] = runs.stories([row])
        job = runs.Link("job", row.job_id) if row.job_id else story.link
        stands = how_job_stands(request, job, Cluster.read())
        return self.render(request, "run", title=row.name, run=row, story=story, job_stands=stands)
