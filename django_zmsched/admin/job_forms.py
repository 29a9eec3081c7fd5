from datetime import datetime
from typing import Any

from django import forms
from django.utils.translation import gettext_lazy as _

from ..models import Job
from ..reports import reading, workflows
from .fields import as_form_error, json_field


class MoveForm(forms.Form):
    due_at = forms.CharField(
        label=_("New date"),
        help_text=_("With a zone, such as 2027-03-01 09:00Z or 2027-03-01 09:00 Asia/Tokyo."),
    )

    def clean_due_at(self) -> datetime:
        with as_form_error():
            return reading.read_instant(self.cleaned_data["due_at"])


class EventForm(forms.Form):
    name = forms.CharField(label=_("Name"), max_length=200)
    value = json_field(_("Value"), _("As JSON. Empty means none."))

    def __init__(self, data: Any, job: Job) -> None:
        awaited = workflows.awaited_events(job)
        super().__init__(data, initial={"name": next(iter(awaited), "")}, label_suffix="")
        self._job = job
        for name in awaited[: workflows.FEW]:
            takes = reading.describe_event(job.name, name)
            typed, plain = _("“%(name)s” takes %(takes)s."), _("“%(name)s” gets it as it is typed.")
            text = (typed if takes else plain) % {"name": name, "takes": takes}
            self.fields["value"].help_text = f"{self.fields['value'].help_text} {text}"

    def clean_value(self) -> Any:
        given = self.cleaned_data
        with as_form_error():
            return reading.read_event(given["value"], self._job.name, given.get("name", ""))
