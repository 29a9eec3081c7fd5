"""Form fields that read what people really type, and say what to type when they cannot."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from django import forms
from django.utils.text import capfirst

from .. import compat
from ..reports import reading, words


def sentence(error: object) -> str:
    text = capfirst(str(error))
    return text if text.endswith((".", "?")) else f"{text}."


@contextmanager
def as_form_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise forms.ValidationError(sentence(error)) from None


class DurationField(forms.Field):
    def to_python(self, value: Any) -> timedelta | None:
        with as_form_error():
            return reading.read_duration(value) if value and value.strip() else None

    def prepare_value(self, value: Any) -> Any:
        with compat.untranslated():  # Only the English units can be read back.
            return words.exact(value) if isinstance(value, timedelta) else value


def json_field(label: Any, help_text: Any) -> forms.CharField:
    widget = forms.Textarea({"rows": 4, "spellcheck": "false"})
    return forms.CharField(label=label, required=False, widget=widget, help_text=help_text)


class JobSelect(forms.Select):
    """Gives each job's option its parameters, which the page's script shows beside the payload."""

    parameters: Mapping[str, str] = {}

    def create_option(self, name: str, value: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        option = super().create_option(name, value, *args, **kwargs)
        option["attrs"]["data-parameters"] = self.parameters.get(value, False)
        return option
