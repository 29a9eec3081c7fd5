import operator
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import takewhile
from typing import Any

from django import forms
from django.utils.crypto import salted_hmac
from django.utils.text import Truncator
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from .. import payloads
from ..common import values
from ..declare import registry, schedulespec
from ..declare.jobspec import JobSpec
from ..models import Schedule
from ..reports import reading, words
from ..reports.replicas import Cluster
from ..reports.schedules import Summary
from ..store import db
from ..store.schedules import definitions
from .fields import DurationField, JobSelect, json_field, sentence

CATCH_UP = [("none", _("Skip them")), ("latest", _("Run the latest")), ("all", _("Run all"))]


def key_of(row: Schedule) -> str:
    """Return a stored schedule's own name. Its row has that name prefixed with the job's name."""
    return str(row.name.removeprefix(definitions.stored_name(row.job_name, "")))


def _version(row: Schedule) -> str:
    return salted_hmac(__name__, repr(row.definition), algorithm="sha256").hexdigest()


def _payload_help(job_name: str) -> str:
    spec = registry.project().jobs.get(job_name)
    if not (parameters := spec and reading.describe_parameters(spec.handler)):
        return gettext("The job takes no arguments.") if spec else ""
    return gettext("A JSON object of the job's arguments: %s") % parameters


def _shown(field: str, value: Any, other: Any) -> str:
    """Show one of a field's two values. A long text is cut to where it differs from the other."""
    if not value:
        return gettext("none")
    if isinstance(value, timedelta):
        return words.exact(value)
    if field == "catch_up":
        return f"“{dict(CATCH_UP)[value]}”"
    alike = len(list(takewhile(bool, map(operator.eq, value, other or ""))))
    return f"“{Truncator(f'…{value[alike - 100 :]}' if alike > 200 else value).chars(300)}”"


class ScheduleForm(forms.Form):
    job = forms.ChoiceField(label=_("Job"), widget=JobSelect)
    name = forms.CharField(label=_("Name"), help_text=_("Unique for this job, such as tenant-42."))
    cron = forms.CharField(
        label=_("Cron expression"), required=False, help_text=_("Such as 0 9 * * MON.")
    )
    time_zone = forms.CharField(
        label=_("Time zone"), required=False, help_text=_("Such as Asia/Tokyo. Empty means UTC.")
    )
    every = DurationField(
        label=_("Interval"),
        required=False,
        help_text=_("Instead of a cron expression, such as 90s, 5m or 1h 30m."),
    )
    catch_up = forms.ChoiceField(label=_("Missed instants"), required=False, choices=CATCH_UP)
    tolerance = DurationField(
        label=_("Tolerance"), required=False, help_text=_("How late it may start. Default: 1 min.")
    )
    jitter = DurationField(
        label=_("Jitter"), required=False, help_text=_("Delays each start by up to this long.")
    )
    expires = DurationField(
        label=_("Expires"), required=False, help_text=_("Cancels a job not started by then.")
    )
    payload = json_field(_("Payload"), "")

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
        if sees_data:
            job.widget.parameters = helps = {name: _payload_help(name) for name in sorted(names)}
            chosen = self["job"].value() or min(names, default="")
            self.fields["payload"].help_text = helps.get(chosen, "")
        else:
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
            if spec:
                options["payload"] = self._payload(spec)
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

    def _payload(self, spec: JobSpec) -> dict[str, Any]:
        typed = self.cleaned_data.get("payload")
        if typed is not None and not (self._row and typed == self._row.payload_json):
            return reading.read_payload(typed, spec.handler)
        # A payload that was not edited, or that this user may not see, is kept as it is stored.
        stored = payloads.decode(self._row.payload_json if self._row else "{}")
        return schedulespec.read_payload(stored, "the payload")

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
            if field in self.fields:
                self.add_error(field, sentence(text))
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
            is_stale = stored and seen and seen != _version(stored)
            if not (stored and is_stale and (differences := [*self._differences(stored)])):
                return self._store()
        text = _(
            "Somebody has changed this schedule since you opened it, and nothing was saved. "
            "Save again to replace what is stored."
        )
        for each in (str(text), *differences):
            self.add_error(None, each)
        self.data = {**dict(self.data.items()), "version": _version(stored)}
        return None

    def _differences(self, stored: Schedule) -> Iterator[str]:
        """Say, for each field, what saving this form would overwrite."""
        text = _("%(label)s: %(stored)s is stored, and you have %(own)s.")
        for field in (*self._OPTIONS, "payload"):
            column = "payload_json" if field == "payload" else field
            theirs, own = getattr(stored, column), getattr(self._definition, column)
            if field in self.fields and theirs != own:
                shown = {"stored": _shown(field, theirs, own), "own": _shown(field, own, theirs)}
                yield text % {"label": self[field].label, **shown}

    def _store(self) -> Schedule:
        return definitions.store(self._spec.names, self._key, self._definition)
