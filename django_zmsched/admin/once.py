"""A form that is sent twice, as by a double click, is carried out once."""

import json
import time
from collections.abc import Callable

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.crypto import salted_hmac
from django.utils.translation import gettext as _

from ..store import memos

#: A duplicate request waits up to this many seconds for the original request's response.
PATIENCE = 20.0


def say(request: HttpRequest, level: int, text: str) -> None:
    messages.add_message(request, level, text)
    vars(request).setdefault("zmsched_said", []).append((level, text))


def carry_out(request: HttpRequest, view: Callable[[], HttpResponse], back: str) -> HttpResponse:
    """Call the view once per form, even if the form is submitted twice.

    The duplicate gets a copy of the first response, since the browser shows only the later one.
    """
    if "once" not in request.POST:
        return view()
    sent = repr([request.user.pk, request.get_full_path(), sorted(request.POST.lists())])
    key = salted_hmac(__name__, sent, algorithm="sha256").hexdigest()
    deadline = time.monotonic() + PATIENCE
    while not memos.reserve(key):
        if answer := memos.read(key):
            location, said = json.loads(answer)
            for level, text in [*said, (messages.INFO, _("It was sent twice, and done once."))]:
                say(request, level, text)
            return HttpResponseRedirect(location)
        if time.monotonic() > deadline:
            say(request, messages.WARNING, _("It was sent twice. The first has not yet ended."))
            return HttpResponseRedirect(back)
        time.sleep(0.1)
    response = None
    try:
        return (response := view())
    finally:
        # Remember only a redirect, which means success. After any other page, allow a resubmit.
        if isinstance(response, HttpResponseRedirect):
            memos.fill(key, json.dumps([response.url, vars(request).get("zmsched_said", [])]))
        else:
            memos.drop(key)
