"""Pickle works, and is decoded only by a task's run and by whoever asks Celery for a result."""

import json
import pickle

import pytest
from celery import signals
from django.core.management import call_command
from django.test import TestCase
from kombu.exceptions import ContentDisallowed

from django_zmsched import enqueue
from django_zmsched.models import Job
from django_zmsched.testing import drain
from tests.adoption.test_tasks import warnings

pytestmark = pytest.mark.django_db
decoded = []


def decode(word):
    decoded.append(word)
    return word


class Telltale:
    def __init__(self, word):
        self.word = word

    def __reduce__(self):
        return decode, (self.word,)


@pytest.fixture
def pickled(app, task):
    decoded.clear()
    app.conf.update(accept_content=["pickle"], task_serializer="pickle", result_serializer="pickle")
    return task()(lambda given: Telltale("result"))


@pytest.mark.parametrize("backend", [None, "cache+memory://"])
def test_the_admin_and_the_command_line_decode_nothing(app, pickled, admin_client, hear, backend):
    app.conf.result_backend, revoked = backend, []
    hear(signals.task_revoked, lambda request, **said: revoked.append(request.args))
    ran, dated = (pickled.apply_async([Telltale(n)], countdown=n) for n in (0, 999))
    assert drain() == 1 and decoded == [0]
    with TestCase.captureOnCommitCallbacks(execute=True):
        call_command("zmsched", "cancel", dated.id)
    for job in Job.objects.all():
        assert admin_client.get(f"/admin/django_zmsched/job/{job.pk}/change/").status_code == 200
        call_command("zmsched", "explain", str(job.pk))
    assert decoded == [0]
    assert ran.get(1) == "result"
    assert drain() == 1 and [*map(list, revoked)] == [[999]] and dated.state == "REVOKED"


def test_a_payload_cannot_pass_for_a_pickled_message(pickled):
    pickled.delay(Telltale("forged"))
    payload = json.loads(Job.objects.get().payload_json)
    Job.objects.all().delete()
    forged = enqueue("it", payload)
    drain()
    assert "not sent through Celery" in forged.wait(0).error_message and decoded == []


def test_a_serializer_that_is_not_accepted_is_named_and_never_decoded(app, task):
    decoded.clear()
    result = task(serializer="pickle")(lambda given: None).delay(Telltale("refused"))
    assert "accept_content lacks it" in warnings()
    drain()
    assert (type(result.result), Job.objects.get().state, decoded) == (
        ContentDisallowed,
        "dead",
        [],
    )


def test_a_result_in_json_is_never_taken_for_a_pickle(app, task):
    app.conf.accept_content, data = ["json", "pickle"], pickle.dumps(Telltale("forged"), 0)
    kind = {"content_type": "application/x-python-serialize", "content_encoding": "binary"}
    lookalike = {**kind, "data": data.hex()}
    result = task()(lambda: lookalike).delay()
    drain()
    assert result.get(1) == lookalike


def test_errors_and_extended_results_keep_their_types(app, task):
    app.conf.update(accept_content=["pickle"], task_serializer="pickle", result_serializer="pickle")
    app.conf.result_extended = True
    looks_up = task()(lambda key: {frozenset({1}): {2}}[key])
    found, missed = looks_up.delay(frozenset({1})), looks_up.delay(frozenset({3}))
    drain()
    assert (found.get(1), list(found.args)) == ({2}, [frozenset({1})])
    assert (type(missed.result), missed.result.args) == (KeyError, (frozenset({3}),))
