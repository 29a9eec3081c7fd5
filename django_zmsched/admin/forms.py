from datetime import datetime
from typing import Any

from django import forms
from django.utils.translation import gettext_lazy as _

from .. import payloads
from ..common import values
from ..declare import registry, schedulespec
from ..models import Schedule
from ..reports import schedules, words
from ..store import db
from ..store.schedules import definitions


class MoveForm(forms.Form):
    due_at = forms.CharField(
        label=_("New date"),
        help_text=_("With a zone, such as 2027-03-01 09:00Z or 2027-03-01T09:00+01:00."),
    )

    def clean_due_at(self) -> datetime:
        try:
            return words.read_instant(self.cleaned_data["due_at"])
        except ValueError as error:
            raise forms.ValidationError(str(error)) from None


def key_of(row: Schedule) -> str:
    """The name that was given to `schedule()`."""
    return str(row.name.removeprefix(definitions.stored_name(row.job_name, "")))


class ScheduleForm(forms.Form):
    job = forms.ChoiceField(label=_("Job"))
    name = forms.CharField(label=_("Name"), help_text=_("Unique for this job, such as tenant-42."))
    cron = forms.CharField(
        label=_("Cron expression"), required=False, help_text=_("Such as 0 9 * * MON.")
    )
    time_zone = forms.CharField(
        label=_("Time zone"), required=False, help_text=_("Such as Asia/Tokyo. Empty means UTC.")
    )
    every = forms.DurationField(
        label=_("Interval"),
        required=False,
        help_text=_("Instead of cron: seconds, or HH:MM:SS."),
    )
    catch_up = forms.ChoiceField(
        label=_("Missed instants"),
        required=False,
        choices=[("none", _("Skip them")), ("latest", _("Run the latest")), ("all", _("Run all"))],
    )
    tolerance = forms.DurationField(
        label=_("Tolerance"), required=False, help_text=_("How late it may start. Default: 60 s.")
    )
    jitter = forms.DurationField(
        label=_("Jitter"), required=False, help_text=_("Delays each start by up to this long.")
    )
    expires = forms.DurationField(
        label=_("Expires"), required=False, help_text=_("Cancels a job not started by then.")
    )
    payload = forms.CharField(
        label=_("Payload"),
        required=False,
        widget=forms.Textarea({"rows": 4, "spellcheck": "false"}),
        help_text=_("The job's arguments by name, as a JSON object."),
    )

    _OPTIONS = ("cron", "time_zone", "every", "catch_up", "tolerance", "jitter", "expires")

    def __init__(self, data: Any, row: Schedule | None, *, sees_data: bool) -> None:
        super().__init__(data, label_suffix="")
        self._row = row
        names = {spec.name for spec in registry.project().jobs.values()}
        if row:
            names = {row.job_name}
            self.initial = {option: getattr(row, option) or None for option in self._OPTIONS}
            self.initial |= {"job": row.job_name, "name": key_of(row), "payload": row.payload_json}
            self.fields["job"].disabled = self.fields["name"].disabled = True
        job = self.fields["job"]
        assert isinstance(job, forms.ChoiceField)
        job.choices = [(name, name) for name in sorted(names)]
        if not sees_data:
            del self.fields["payload"]

    def clean(self) -> dict[str, Any]:
        given = self.cleaned_data
        if self.errors:
            return given
        options = {option: given[option] for option in self._OPTIONS if given[option] != ""}
        if options["every"] and options.get("time_zone") == "UTC":
            del options["time_zone"]  # What the row of every interval says.
        # Whoever may not see the payload leaves it as it is.
        payload = given.get("payload", self._row.payload_json if self._row else "")
        try:
            self.spec = registry.project().job_named(given["job"])
            self.key = values.name(given["name"], "name")
            options["payload"] = payloads.decode(payload or "{}")
            self.definition = schedulespec.stored(self.spec, options)
        except ValueError as error:
            raise forms.ValidationError(str(error)) from None
        names = [definitions.stored_name(each, self.key) for each in self.spec.names]
        if not self._row and db.rows(Schedule).filter(name__in=names).exists():
            self.add_error("name", _("This job already has a schedule of that name."))
        return given

    def preview(self) -> dict[str, Any]:
        timing, cron = self.definition.timing(self.key), self.definition.cron
        instants = schedules.upcoming(timing, timing.after(db.now()))
        return {
            "instants": instants,
            "description": cron and words.describe(cron),
            "cautions": cron and words.cautions(cron),
        }

    def save(self) -> Schedule:
        return definitions.store(self.spec.names, self.key, self.definition)
