from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from django.contrib import messages
from django.core.exceptions import BadRequest
from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.translation import gettext as _

from .. import payloads
from ..common import values
from ..declare import registry
from ..enqueueing import api
from ..exceptions import InvalidOption
from ..models import Job
from ..reports import jobs, names, queues, timeline, words, workflows
from ..reports.replicas import Cluster
from ..store import db
from ..store.jobs import key_dates, operations
from .base import PAGE_SIZE, Operation, Pager, Pages, page_number, paged, require, sees_data
from .fields import sentence
from .job_actions import ACTIONS, Action, describe_filter, filter_of
from .job_forms import EventForm


def _has_date(job: Job) -> bool:
    if job.state == "pending" and job.waits_for:
        return bool(workflows.first_ends([job]))
    return not key_dates.fingerprint_at(job.next_attempt_at)


class JobAdmin(Pages):
    def get_urls(self) -> list[URLPattern]:
        return [
            self.route("dead/", self.dead_view, "dead"),
            self.route("names/", self.names_view, "names"),
            *super().get_urls(),
        ]

    def listing(self, request: HttpRequest) -> dict[str, Any]:
        number, now = page_number(request), db.now()
        try:
            chosen = filter_of(request)
            rows, tally = chosen.page(now, (number - 1) * PAGE_SIZE, PAGE_SIZE)
        except BadRequest as error:
            self.message_user(request, sentence(error), messages.ERROR)
            chosen, rows, tally = jobs.Filter(), [], words.Tally()
        return {
            "filter": chosen,
            "rows": [(job, jobs.standing(job, now)) for job in rows],
            "tally": tally,
            "pager": Pager(number, tally.capped or tally.number > number * PAGE_SIZE),
            "states": ["pending", *jobs.STAGES, *jobs.KINDS_OF_LATER, *Job.State.values[1:]],
            "names": sorted(registry.project().jobs)[:500],
            "queues": sorted(queues.known()),
            "narrowed": [
                (field, chosen.given[field], text)
                for field, text in describe_filter(chosen).items()
                if field not in ("q", "state", "name", "queue")
            ],
        }

    def dead_view(self, request: HttpRequest) -> HttpResponse:
        require(self.has_view_or_change_permission(request))
        every = jobs.dead_groups()
        groups, pager = paged(request, every)
        context = {"groups": groups, "pager": pager, "count": len(every), "cap": jobs.DEAD_CAP}
        return self.render(request, "dead", title=_("Dead jobs"), **context)

    def names_view(self, request: HttpRequest) -> HttpResponse:
        require(self.has_view_or_change_permission(request))
        search, order = request.GET.get("q", "").strip(), request.GET.get("order", "").lower()
        order = order if order in names.ORDERS else "failing"
        found, pager = paged(request, names.find(Cluster.read(), search, order))
        failed = db.rows(Job).only("error_type", "error_text", "error", "reason")
        last = failed.in_bulk([each.error_job_id for each in found if each.error_job_id])
        rows = []
        for each in found:
            job = last.get(each.error_job_id)
            in_full = job and sees_data(request) and job.error_type == each.error_type
            error = timeline.last_error(job) if job and in_full else each.error_type
            rows.append((each, job, error))
        orders = {"failing": _("Failing first"), "slow": _("Slowest first"), "name": _("By name")}
        context = {"rows": rows, "pager": pager, "q": search, "order": order, "orders": orders}
        return self.render(request, "names", title=_("Job names"), tab="names", **context)

    def detail(self, request: HttpRequest, row: Job) -> HttpResponse:
        cluster = Cluster.read()
        callback_of = detail = None
        with suppress(ValueError, TypeError):
            callback_of = row.options.batch
        with suppress(ValueError):
            detail = row.progress_detail
        stored = {
            _("Payload"): row.payload_json,
            _("Result"): None if row.why_no_result else row.result_json,
            _("Progress"): detail is not None and payloads.encode(detail, "detail"),
            _("Metadata"): row.metadata_json,
        }
        explanation = timeline.explain(row, cluster, with_message=sees_data(request))
        return self.render(
            request,
            "job",
            title=row.name,
            job=row,
            progress=jobs.progress_of(row),
            standing=jobs.standing(row, cluster.now),
            explanation=explanation,
            named=jobs.named_in(explanation, but=row),
            run=jobs.run_of(row),
            callback_of=callback_of,
            flow=workflows.read(row),
            sleeps=any(call.kind == "sleep" for call in workflows.awaited(row)),
            has_date=_has_date(row),
            entries=timeline.entries(row),
            data={k: words.pretty(v) for k, v in stored.items() if v and sees_data(request)},
        )

    def operations(self) -> Mapping[str, Operation]:
        return {
            **{action: partial(self._act, action) for action in ACTIONS},
            "send": self._send,
            "pause_queue": partial(self._pause_queue, True),
            "resume_queue": partial(self._pause_queue, False),
        }

    def _act(self, action: str, request: HttpRequest) -> HttpResponse | None:
        return Action(self, action, request).answer()

    def _send(self, request: HttpRequest) -> HttpResponse | None:
        if (job := self.selected(request).first()) is None:
            return self.gone(request)
        # An answer that was typed for one wait must not end a later wait of the same name.
        waits = workflows.open_receives(job)
        has_moved_on = not (job.finished or {*request.POST.get("waits", "").split()} <= {*waits})
        form = EventForm(request.POST if "post" in request.POST else None, job)
        if form.is_valid() and not has_moved_on:
            name, value = form.cleaned_data["name"], form.cleaned_data["value"]
            unchanged = Q(pk=job.pk, checkpoints=job.checkpoints) if waits else Q(pk=job.pk)
            try:
                sent = api.send(unchanged, name, value, None, on_request=True)
            except ValueError as error:
                form.add_error(None, sentence(error))
            else:
                text = _("The event “%s” was sent.") % name
                if sent:
                    self.log_change(request, job, text)
                text = f"{text} {workflows.kept_for_later(job, name)}".strip()
                self.tell(
                    request, sent, text, _("Nothing was sent: the job has finished, or moved on.")
                )
                return None
        text = _("To %s. It is kept until the job receives it.") % job
        text += " " + timeline.explain(job, Cluster.read(), with_message=False)
        late = _("Nothing was sent, because that wait has ended meanwhile.")
        return self.confirm(
            request,
            _("Send an event"),
            text,
            _("Send"),
            seen={"waits": " ".join(waits)},
            form=form,
            warnings=[late] if has_moved_on else [],
        )

    def _pause_queue(self, pause: bool, request: HttpRequest) -> None:
        try:
            name = values.queue(request.POST.get("queue", ""), "queue")
        except InvalidOption as error:
            raise BadRequest(error) from None
        text = (_("Queue %s is paused.") if pause else _("Queue %s is resumed.")) % name
        if changed := (operations.pause_queue if pause else operations.resume_queue)(name):
            self.log_other(request, _("Queue %s") % name, text)
        self.tell(request, changed, text, _("Queue %s was already so.") % name)
