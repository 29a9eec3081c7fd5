from collections.abc import Mapping
from typing import Any

from django import forms
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.http import urlencode
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from ..declare import registry
from ..declare.limits import name_of
from ..models import LimitKey
from ..reports import limits
from .base import Operation, Pages, paged
from .fields import sentence


class SizeForm(forms.Form):
    limit = forms.ChoiceField(label=gettext_lazy("Limit"))
    key = forms.CharField(
        label=gettext_lazy("Key"),
        required=False,
        help_text=gettext_lazy("Such as a tenant's id. Leave it empty for a limit without keys."),
    )
    running = forms.IntegerField(
        label=gettext_lazy("Running"),
        required=False,
        min_value=1,
        help_text=gettext_lazy("How many jobs at a time. Empty means as in the code."),
    )
    rate = forms.CharField(
        label=gettext_lazy("Rate"),
        required=False,
        help_text=gettext_lazy("Such as 100/m or 5/10s. Empty means as in the code."),
    )

    def __init__(self, data: Any, chosen: limits.KeyReport | None) -> None:
        size = chosen and chosen.size
        initial = {"running": size.running, "rate": size.rate} if size else {}
        super().__init__(data, initial=initial, label_suffix="")
        if chosen:
            del self.fields["limit"], self.fields["key"]
        elif isinstance(field := self.fields["limit"], forms.ChoiceField):
            known = sorted(registry.project().limits.items())
            field.choices = [(name, f"{name} ({limit.policy})") for name, limit in known]


class LimitAdmin(Pages):
    def listing(self, request: HttpRequest) -> dict[str, Any]:
        keys, pager = paged(request, limits.resized_keys(""))
        return {
            "keys": limits.busiest_keys(),
            "resized": limits.reports(keys),
            "pager": pager,
            "has_limits": bool(registry.project().limits),
        }

    def detail(self, request: HttpRequest, row: LimitKey) -> HttpResponse:
        jobs = self.url_if_allowed(request, model="job")
        return HttpResponseRedirect(f"{jobs}?{urlencode({'limit_key': row.key})}")

    def operations(self) -> Mapping[str, Operation]:
        return {"resize": self._resize, "reset": self._reset}

    def _resize(self, request: HttpRequest) -> HttpResponse | None:
        """Change the size of the key that was chosen in the list, or else of one that is typed."""
        key = request.POST.get(ACTION_CHECKBOX_NAME, "")
        limit, chosen = registry.project().limits.get(name_of(key)), None
        if key:
            if limit is None or len(key) > 200:
                return self.gone(request)
            [chosen] = limits.reports([key])
        form = SizeForm(request.POST if "post" in request.POST else None, chosen)
        if form.is_valid():
            given = form.cleaned_data
            try:
                of_key = (limit, key) if limit else limits.read_key(given["limit"], given["key"])
                text = limits.resize(*of_key, given["running"], given["rate"] or None)
            except ValueError as error:
                form.add_error(None, sentence(error))
            else:
                self.log_other(request, of_key[1], text)
                self.tell(request, True, text)
                return None
        text = _("The new size holds within a poll. Jobs that are running go on.")
        if limit:
            text = (
                _("The code gives %(key)s %(size)s.") % {"key": key, "size": limit.policy}
                + f" {text}"
            )
        return self.confirm(request, _("Set a key's size"), text, _("Save"), form=form)

    def _reset(self, request: HttpRequest) -> None:
        changed, text = limits.reset(key := request.POST.get(ACTION_CHECKBOX_NAME, ""))
        if changed:
            self.log_other(request, key, text)
        self.tell(request, changed, text, text)
