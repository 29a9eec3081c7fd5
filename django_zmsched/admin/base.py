"""The base of our admin pages. They use Django's layout, permissions and log, but not its forms."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, NamedTuple

from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.contrib.admin.utils import quote, unquote
from django.core.exceptions import BadRequest, PermissionDenied, ValidationError
from django.db import router, transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.utils.http import url_has_allowed_host_and_scheme
from django.utils.text import capfirst
from django.utils.translation import gettext as _

from ..common import current, values
from ..reports import access, words
from ..store import db
from . import once

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin

PAGE_SIZE = 50
#: Handles a posted action. It returns a page, or None to redirect to where the user came from.
Operation = Callable[[HttpRequest], HttpResponse | None]


class Pager(NamedTuple):
    number: int
    more: bool


def page_number(request: HttpRequest) -> int:
    typed = request.GET.get("p", "")
    return max(1, int(typed)) if typed.isdecimal() and len(typed) < 6 else 1


def paged(request: HttpRequest, rows: QuerySet[Any] | Sequence[Any]) -> tuple[list[Any], Pager]:
    """Return the requested page. To avoid a COUNT, read one extra row to see if more follow."""
    number = page_number(request)
    found = list(rows[(number - 1) * PAGE_SIZE : number * PAGE_SIZE + 1])
    return found[:PAGE_SIZE], Pager(number, len(found) > PAGE_SIZE)


def sees_data(request: HttpRequest) -> bool:
    return request.user.has_perm("django_zmsched.view_job_data")


def require(allowed: bool) -> None:
    if not allowed:
        raise PermissionDenied


class Pages(ModelAdmin):
    """Serves a model's list, a page for each row, and the operations posted to the list."""

    def listing(self, request: HttpRequest) -> dict[str, Any]:
        raise NotImplementedError

    def detail(self, request: HttpRequest, row: Any) -> HttpResponse:
        raise NotImplementedError

    def operations(self) -> Mapping[str, Operation]:
        return {}

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return db.rows(self.model)

    def get_urls(self) -> list[URLPattern]:
        return [
            self.route("", self.changelist_view, "changelist"),
            self.route("<path:object_id>/change/", self.change_view, "change"),
        ]

    def route(self, pattern: str, view: Callable[..., HttpResponse], name: str) -> URLPattern:
        @wraps(view)
        def guarded(request: HttpRequest, **kwargs: str) -> HttpResponse:
            typed = [*kwargs.values(), *request.GET.values(), *request.POST.values()]
            if any(values.UNSTORABLE.search(str(each)) for each in typed):
                raise BadRequest("NUL cannot be stored or searched for")
            with words.in_one_language(), current.acting_as(f"user:{request.user.get_username()}"):
                answer = partial(view, request, **kwargs)
                return once.carry_out(request, answer, self._origin(request))

        # Opt out of ATOMIC_REQUESTS, since an action on many jobs must commit batch by batch.
        unwrapped = transaction.non_atomic_requests(router.db_for_write(self.model))(guarded)
        name = f"django_zmsched_{self.opts.model_name}_{name}"
        return path(pattern, self.admin_site.admin_view(unwrapped), name=name)

    def url(self, page: str = "changelist", row: Any = None, model: str = "") -> str:
        name = f"admin:django_zmsched_{model or self.opts.model_name}_{page}"
        return reverse(name, args=[quote(row.pk)] if row else [], current_app=self.admin_site.name)

    def url_if_allowed(self, request: HttpRequest, row: Any = None, model: str = "") -> str:
        """Return the URL of a row or a list, or the admin's index if the user may not see it."""
        if access.may_see(request.user, model or str(self.opts.model_name)):
            return self.url("change" if row else "changelist", row, model)
        return reverse("admin:index", current_app=self.admin_site.name)

    def render(self, request: HttpRequest, template: str, **context: Any) -> HttpResponse:
        request.current_app = self.admin_site.name
        shared = {
            "opts": self.opts,
            "title": capfirst(self.opts.verbose_name_plural),
            "list_url": self.url(),
            "here": request.get_full_path(),
            "may_change": self.has_change_permission(request),
            "sees_data": sees_data(request),
            "now": db.now(),
        }
        context = {**self.admin_site.each_context(request), **shared, **context}
        return TemplateResponse(request, f"admin/django_zmsched/{template}.html", context)

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        require(self.has_view_or_change_permission(request))
        if request.method != "POST":
            return self.render(request, f"{self.opts.model_name}_list", **self.listing(request))
        require(self.has_change_permission(request))
        if not (operation := self.operations().get(request.POST.get("action", ""))):
            raise BadRequest("unknown action")
        return operation(request) or HttpResponseRedirect(self._origin(request))

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        require(self.has_view_or_change_permission(request))
        row = self.get_object(request, unquote(object_id))
        return self.detail(request, row) if row else self.gone(request)

    def gone(self, request: HttpRequest) -> HttpResponse:
        text = _("There is no such %s. It may have been pruned.") % self.opts.verbose_name
        self.warn(request, text)
        return HttpResponseRedirect(self.url_if_allowed(request))

    def _origin(self, request: HttpRequest) -> str:
        origin = request.POST.get("next", "")
        return origin if url_has_allowed_host_and_scheme(origin, None) else request.get_full_path()

    def selected(self, request: HttpRequest) -> QuerySet[Any]:
        try:
            return db.rows(self.model).filter(pk__in=request.POST.getlist(ACTION_CHECKBOX_NAME))
        except (ValidationError, ValueError):
            raise BadRequest("malformed id") from None

    def confirm(
        self,
        request: HttpRequest,
        title: str,
        text: str,
        button: str,
        *,
        seen: Mapping[str, str] | None = None,
        **context: Any,
    ) -> HttpResponse:
        """Render a confirmation page, whose button repeats this POST with `post=yes` added.

        A `form` in `context` adds its fields. `seen` adds hidden ones, to record what was shown.
        """
        form, seen = context.get("form"), seen or {}
        own = {"csrfmiddlewaretoken", "post", "once", *seen, *(form.fields if form else ())}
        carried = [(k, v) for k, each in request.POST.lists() if k not in own for v in each]
        context |= {"text": text, "button": button, "back": self._origin(request)}
        return self.render(
            request, "confirm", title=title, carried=[*carried, *seen.items()], **context
        )

    def log_other(self, request: HttpRequest, what: str, message: str) -> None:
        """Write an entry in the admin's log for an action on a queue or on many rows."""
        assert request.user.pk is not None
        LogEntry.objects.create(
            user_id=request.user.pk,
            content_type=get_content_type_for_model(self.model),
            object_id="",
            object_repr=what[:200],
            action_flag=CHANGE,
            change_message=message,
        )

    def tell(self, request: HttpRequest, worked: object, text: str, otherwise: str = "") -> None:
        level = messages.SUCCESS if worked else messages.WARNING
        once.say(request, level, text if worked else otherwise)

    def warn(self, request: HttpRequest, text: str) -> None:
        once.say(request, messages.WARNING, text)
