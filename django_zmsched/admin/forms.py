import operator
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from typing import Any

from django import forms
from django.utils.crypto import salted_hmac
from django.utils.text import Truncator
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from .. import encryption, payloads
from ..common import values
from ..declare import registry, schedulespec
from ..declare.jobspec import JobSpec
from ..models import Schedule
from ..reports import reading, words
from ..reports.replicas import Cluster
from ..reports.schedules import Summary
from ..store import db
from ..store.schedules import definitions
from ..triggers import bounds, cron, dialect
from .fields import DurationField, JobSelect, json_field, sentence

CATCH_UP = [("none", _("Skip them")), ("latest", _("Run the latest")), ("all", _("Run all"))]
OVERLAP = [
    ("skip", _("Skip the instant")),
    ("wait", _("Wait for it")),
    ("allow", _("Run beside it")),
]
#: The fields whose columns have another name.
_COLUMNS = {"payload": "payload_json", "queue": "own_queue", "priority": "own_priority"}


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
    if isinstance(value, int):
        return str(value)
    if not value:
        return gettext("none")
    if isinstance(value, datetime):
        return words.stamp(value)
    if isinstance(value, timedelta):
        return words.exact(value)
    if field in ("catch_up", "overlap"):
        return f"“{dict(CATCH_UP + OVERLAP).get(value, value)}”"
    alike = len(list(takewhile(bool, map(operator.eq, value, other or ""))))
    return f"“{Truncator(f'…{value[alike - 100 :]}' if alike > 200 else value).chars(300)}”"


def _typed_bounds(row: Schedule) -> dict[str, str]:
    """Return a row's start and end as a user would type them, in the schedule's zone."""
    try:
        zone = cron.zone(row.time_zone)
    except ValueError:
        zone = UTC  # The row is broken, and the form is there to mend it.
    typed = {}
    if row.starts_at:
        start = row.starts_at.astimezone(zone)
        typed["starts_at"] = reading.spell_bound(start)
        # The clocks may skip the wall time that a rule starts at, which then only `dtstart` has.
        if row.dtstart and row.dtstart != f"{start:%Y-%m-%dT%H:%M:%S}":
            typed["starts_at"] = row.dtstart.replace("T", " ")
    if row.ends_at:
        end = row.ends_at.astimezone(zone)
        is_whole_day = bounds.end(end.date(), zone) == row.ends_at
        typed["ends_at"] = str(end.date()) if is_whole_day else reading.spell_bound(end)
    return typed


class ScheduleForm(forms.Form):
    job = forms.ChoiceField(label=_("Job"), widget=JobSelect)
    name = forms.CharField(label=_("Name"), help_text=_("Unique for this job, such as tenant-42."))
    cron = forms.CharField(
        label=_("Cron expression"), required=False, help_text=_("Such as 0 9 * * MON.")
    )
    rrule = forms.CharField(
        label=_("Recurrence rule"),
        required=False,
        # A one-line input would drop the line breaks of a pasted rule, and join its parts.
        widget=forms.Textarea({"rows": 2, "spellcheck": "false"}),
        help_text=_("Instead of a cron expression, such as FREQ=WEEKLY;INTERVAL=2;BYDAY=FR."),
    )
    every = DurationField(
        label=_("Interval"),
        required=False,
        help_text=_("Instead of a cron expression, such as 90s, 5m or 1h 30m."),
    )
    time_zone = forms.CharField(
        label=_("Time zone"), required=False, help_text=_("Such as Asia/Tokyo. Empty means UTC.")
    )
    starts_at = forms.CharField(
        label=_("Starts at"),
        required=False,
        help_text=_("Such as 2027-03-01 09:00, in that zone. A rule needs it, and counts from it."),
    )
    ends_at = forms.CharField(
        label=_("Ends at"), required=False, help_text=_("A time, or a day, which is included.")
    )
    overlap = forms.ChoiceField(
        label=_("While the last job is unfinished"),
        required=False,
        choices=[("", _("Default")), *OVERLAP],
        help_text=_("The default is to skip, or to wait if all missed instants are run."),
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
    queue = forms.CharField(label=_("Queue"), required=False, help_text=_("Default: the job's."))
    priority = forms.IntegerField(
        label=_("Priority"),
        required=False,
        widget=forms.TextInput,
        help_text=_("Default: the job's."),
    )
    payload = json_field(_("Payload"), "")

    #: A hash of the definition that the form was opened with. It reveals a concurrent edit.
    version = forms.CharField(required=False, widget=forms.HiddenInput)

    _OPTIONS = (
        *("cron", "rrule", "time_zone", "every", "starts_at", "ends_at", "overlap", "catch_up"),
        *("tolerance", "jitter", "expires", "queue", "priority"),
    )

    def __init__(self, data: Any, row: Schedule | None, *, sees_data: bool) -> None:
        super().__init__(data, label_suffix="")
        self._row = row
        names = {spec.name for spec in registry.project().jobs.values()}
        if row:
            names = {row.job_name}
            self.initial = {option: getattr(row, option) or None for option in self._OPTIONS}
            self.initial |= {"queue": row.own_queue, "priority": row.own_priority}
            self.initial |= _typed_bounds(row)
            self.initial |= {"job": row.job_name, "name": key_of(row)}
            self.initial["payload"] = encryption.shown(row.payload_json)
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
        for option in options.keys() - self.errors.keys() - {"starts_at", "ends_at"}:
            with self._errors_under(option):
                schedulespec.DEFINING[option](options[option], f"the {self[option].label}".lower())
                if option == "cron" and not (self._row and self._is_same_cron(self._row)):
                    dialect.parse_new(options["cron"])
        self._read_bounds(options)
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

    def _is_same_cron(self, row: Schedule) -> bool:
        return bool(self.cleaned_data["cron"].upper().split() == row.cron.upper().split())

    def _read_bounds(self, options: dict[str, Any]) -> None:
        """Replace the typed start and end with dates, and check them with the rule."""
        if "time_zone" in self.errors:
            return
        zone = cron.zone(options.get("time_zone", "UTC"))
        for option, what in (("starts_at", "the start"), ("ends_at", "the end")):
            if option in options:
                with self._errors_under(option):
                    options[option] = bounds.read(reading.read_bound(options[option], zone), what)
        if "rrule" in options and "starts_at" not in options:
            self.add_error("starts_at", _("A rule needs a start."))
        if not self.errors.keys() & {"starts_at", "ends_at", "rrule"}:
            with self._errors_under("rrule"):
                schedulespec.read_bounds({**options, "ends_at": None})
            if "rrule" not in self.errors:
                with self._errors_under("ends_at"):
                    schedulespec.read_bounds(options)

    def _payload(self, spec: JobSpec) -> dict[str, Any]:
        typed = self.cleaned_data.get("payload")
        if typed is not None and not (self._row and typed == self.initial["payload"]):
            return reading.read_payload(typed, spec.handler)
        # A payload that was not edited, or that this user may not see, is kept as it is stored.
        stored = payloads.decode(encryption.decrypt(self._row.payload_json if self._row else "{}"))
        return schedulespec.read_payload(stored, "the payload")

    def _check_together(self, options: dict[str, Any]) -> None:
        if len(options.keys() & schedulespec.TRIGGERS) != 1 and "every" not in self.errors:
            self.add_error(None, _("Give either a cron expression, a rule or an interval."))
        elif "every" in options:
            if options["every"] > schedulespec.LONGEST_INTERVAL:
                self.add_error("every", _("At most 24 days. Beyond that, use cron or a rule."))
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
            if field != "payload":
                text = text.replace("starts_at", "the start").replace("ends_at", "the end")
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
            column = _COLUMNS.get(field, field)
            theirs, own = getattr(stored, column), getattr(self._definition, column)
            theirs = encryption.shown(theirs) if field == "payload" else theirs
            if field in self.fields and theirs != own:
                shown = {"stored": _shown(field, theirs, own), "own": _shown(field, own, theirs)}
                yield text % {"label": self[field].label, **shown}

    def _store(self) -> Schedule:
        return definitions.store(self._spec, self._key, self._definition)
