import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from django import forms
from django.utils.crypto import salted_hmac
from django.utils.text import capfirst
from django.utils.translation import gettext_lazy as _

from .. import payloads
from ..common import values
from ..declare import registry, schedulespec
from ..models import Schedule
from ..reports import reading
from ..reports.replicas import Cluster
from ..reports.schedules import Summary
from ..store import db
from ..store.schedules import definitions

CATCH_UP = [("none", _("Skip them")), ("latest", _("Run the latest")), ("all", _("Run all"))]


class MoveForm(forms.Form):
    due_at = forms.CharField(
        label=_("New date"),
        help_text=_("With a zone, such as 2027-03-01 09:00Z or 2027-03-01T09:00+01:00."),
    )

    def clean_due_at(self) -> datetime:
        try:
            return reading.read_instant(self.cleaned_data["due_at"])
        except ValueError as error:
            raise forms.ValidationError(str(error)) from None


class EventForm(forms.Form):
    name = forms.CharField(label=_("Name"), max_length=200)
    value = forms.CharField(
        label=_("Value"),
        required=False,
        widget=forms.Textarea({"rows": 4, "spellcheck": "false"}),
        help_text=_("As JSON. Empty means none."),
    )

    def clean_value(self) -> Any:
        try:
            return reading.read_value(self.cleaned_data["value"])
        except ValueError as error:
            raise forms.ValidationError(f"{capfirst(str(error))}.") from None


def key_of(row: Schedule) -> str:
    """Return a stored schedule's own name. Its row has that name prefixed with the job's name."""
    return str(row.name.removeprefix(definitions.stored_name(row.job_name, "")))


def _version(row: Schedule) -> str:
    return salted_hmac(__name__, repr(row.definition), algorithm="sha256").hexdigest()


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
        help_text=_("Instead of a cron expression: seconds, or HH:MM:SS."),
    )
    catch_up = forms.ChoiceField(label=_("Missed instants"), required=False, choices=CATCH_UP)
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

    #: A hash of the definition that the form was opened with. It reveals a concurrent edit.
    version = forms.CharField(required=False, widget=forms.HiddenInput)

    _OPTIONS = ("cron", "time_zone", "every", "catch_up", "tolerance", "jitter", "expires")

    def __init__(self, data: Any, row: Schedule | None, *, sees_data: bool) -> None:
        super().__init__(data, label_suffix="")
        self._row = row
        names = {spec.name for spec in registry.project().jobs.values()}
        if row:
            names = {row.job_name}
            self.initial = {option: getattr(row, option) or None for option in self._OPTIONS}
            self.initial |= {"job": row.job_name, "name": key_of(row), "payload": row.payload_json}
            self.initial["version"] = _version(row)
            self.fields["job"].disabled = self.fields["name"].disabled = True
        job = self.fields["job"]
        assert isinstance(job, forms.ChoiceField)
        job.choices = [(name, name) for name in sorted(names)]
        if not sees_data:
            del self.fields["payload"]

    def clean(self) -> dict[str, Any]:
        """Check each field by itself before the whole, so that all errors are shown at once."""
        given = self.cleaned_data
        options = {each: given[each] for each in self._OPTIONS if given.get(each) not in ("", None)}
        if "every" in options and options.get("time_zone", "").upper() == "UTC":
            # An interval takes no time zone, but the form fills in UTC for one, so ignore that.
            del options["time_zone"]
        self._check_together(options)
        for option in options.keys() - self.errors.keys():
            with self._errors_under(option):
                schedulespec.DEFINING[option](options[option], f"the {self[option].label}".lower())
        spec = registry.project().jobs.get(given.get("job", ""))
        if "job" in given and not spec:
            self.add_error("job", _("This job is gone from the code."))
        with self._errors_under("payload"):
            # A user who may not see the payload has no field for it, and keeps the stored one.
            payload = given.get("payload", self._row.payload_json if self._row else "")
            options["payload"] = schedulespec.read_payload(
                payloads.decode(payload or "{}"), "the payload"
            )
            if spec:
                schedulespec.payload_json(spec, options["payload"])
        if spec and "name" in given:
            with self._errors_under("name"):
                self._spec, self._key = spec, values.name(given["name"], "the name")
                names = [definitions.stored_name(each, self._key) for each in spec.names]
                if not self._row and db.rows(Schedule).filter(name__in=names).exists():
                    raise ValueError(_("This job already has a schedule of that name"))
        if not self.errors:
            self._definition = schedulespec.stored(self._spec, options)
        return given

    def _check_together(self, options: dict[str, Any]) -> None:
        if ("cron" in options) == ("every" in options) and "every" not in self.errors:
            self.add_error(None, _("Give either a cron expression or an interval."))
        elif "every" in options:
            if options["every"] > schedulespec.LONGEST_INTERVAL:
                self.add_error("every", _("At most 24 days. Beyond that, use a cron expression."))
            if "time_zone" in options:
                self.add_error("time_zone", _("An interval has no time zone. Leave this empty."))
            if options.get("catch_up", "none") != "none":
                self.add_error("catch_up", _("An interval has no fixed instants to miss."))

    @contextmanager
    def _errors_under(self, field: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            text = re.sub(r"as time_zone=\S+", "in the time zone field", str(error))
            stop = "" if text.endswith((".", "?")) else "."
            if field in self.fields:
                self.add_error(field, f"{capfirst(text)}{stop}")
            else:  # The error might quote the payload, which this user may not see.
                self.add_error(None, _("The payload, which you may not set, does not fit the job."))

    def preview(self) -> dict[str, Any]:
        """Save the schedule and roll back, so that the preview shows just what saving would do."""
        with db.rehearsal():
            summary = Summary(self._store(), Cluster.read())
            return {"instants": summary.if_running, "schedule": summary}

    def save(self) -> Schedule | None:
        """Store the schedule. If somebody else has changed it, add an error and return None."""
        with db.write():
            same = db.rows(Schedule).filter(pk=self._row.pk if self._row else 0).select_for_update()
            stored, seen = same.first(), self.cleaned_data["version"]
            if not (stored and seen and seen != _version(stored)):
                return self._store()
        text = _(
            "Somebody has changed this schedule since you opened it, and nothing was saved. "
            "Compare it with what is stored, and save again to replace that."
        )
        self.add_error(None, text)
        self.data = {**dict(self.data.items()), "version": _version(stored)}
        return None

    def _store(self) -> Schedule:
        return definitions.store(self._spec.names, self._key, self._definition)
