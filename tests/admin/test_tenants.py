"""What the pages and the command say of turns, several limits, sizes, debounce and clean-ups."""

import json
from io import StringIO

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission
from django.core.management import CommandError, call_command
from django.utils.html import strip_tags

from django_zmsched import Limit, enqueue_many, job
from django_zmsched.declare import registry
from django_zmsched.models import LimitSize
from tests.support import scenes
from tests.support.hands import HandWorker

pytestmark = pytest.mark.django_db
ROOT = "/admin/django_zmsched/"
LIMITS = f"{ROOT}limitkey/"
tenant, api = Limit("tenant", key="{who}", running=1), Limit("api", running=2)
sync = job(name="sync", fair_by="{who}", limit=[tenant, api])(lambda who: None)
mail = job(name="mail", fair_by="{who}")(lambda who: None)


@job(name="book")
def book(ctx):
    ctx.on_cancel("seat", mail.prepare(scenes.SECRET))
    ctx.on_cancel("hotel", mail.prepare("b")), ctx.on_cancel("hotel", None)
    ctx.receive("paid")


@pytest.fixture(autouse=True)
def _project(monkeypatch):
    project = registry.load([sync, mail, book])
    monkeypatch.setattr(registry, "project", lambda: project)
    scenes.replica(jobs=["sync", "mail", "book"])


def zmsched(*args):
    call_command("zmsched", *map(str, args), stdout=(out := StringIO()))
    return out.getvalue()


def text_of(response):
    return " ".join(strip_tags(response.content.decode()).split())


def said(client, sent):
    """Return the explanation, which the job's page and the command must agree on."""
    [found] = json.loads(zmsched("explain", sent.id, "--json"))
    page = text_of(client.get(f"{ROOT}job/{sent.id}/change/"))
    assert found["explanation"].split(". ", 1)[-1] in page
    return found["explanation"]


def test_a_held_job_names_the_limits_that_are_full(admin_client):
    sent = [sync.enqueue(who) for who in "aabc"]
    HandWorker([sync], slots=9).claim()
    assert said(admin_client, sent[3]) == (
        "Held back by the limit api (running=2). 2 jobs are running. "
        "Fair keys take turns for the room."
    )
    assert "tenant:a (running=1). 1 job is running." in said(admin_client, sent[1])
    assert "api running=2 2 2" in (page := text_of(admin_client.get(LIMITS)))
    assert "tenant:a running=1 1 1" in page
    for key, count in (("api", 4), ("tenant:a", 2), ("tenant:A", 0)):
        assert len(admin_client.get(f"{ROOT}job/", {"limit_key": key}).context["rows"]) == count


def test_a_limit_that_has_room_is_not_blamed(admin_client):
    assert said(admin_client, sync.enqueue("a")) == (
        "Waiting to be let through. The limit api is not full. The limit tenant:a is not full."
    )


def test_a_due_job_says_whose_turn_it_is(admin_client, clock):
    enqueue_many(map(mail.prepare, "aaaa"))
    last = mail.enqueue("a")
    assert "has every turn" in said(admin_client, last)
    mail.enqueue("b"), HandWorker([mail]).claim()
    assert said(admin_client, last).endswith(
        "Its fair key, “a”, takes turns with “b”. 3 jobs of its key are ahead. "
        "The latest turn went to “a”."
    )
    assert "without a fair key take turns with “a”, “b”" in said(admin_client, book.enqueue())


def test_a_debounced_job_says_what_it_waits_for(admin_client, clock):
    call, worker = mail.using(debounce_key="doc:7", delay=30).enqueue, HandWorker([mail], slots=2)
    assert "A further call puts that off" in said(admin_client, first := call("a"))
    clock.advance(30), worker.claim(), worker.claim()
    second = call("a")
    clock.advance(30), worker.claim(), worker.claim()
    explanation = said(admin_client, second)
    assert "earlier job with its debounce key" in explanation and str(first.id) in explanation
    assert "debounce:" not in text_of(admin_client.get(LIMITS)) + zmsched("explain", "doc:7")


def test_a_size_is_set_changed_and_reset_and_the_page_says_by_whom(admin_client):
    def post(**data):
        return text_of(admin_client.post(LIMITS, data, follow=True))

    typed = {"action": "resize", "post": "yes", "limit": "tenant", "key": " <b>7 "}
    assert "rate must be like" in post(**typed, rate="fast") and not LimitSize.objects.exists()
    assert "running or rate" in post(**typed)
    page = post(**typed, running=" 20 ")
    assert "No job has had this key" in page
    assert "tenant:&lt;b&gt;7 running=20 running=1" in page and "by admin in the admin" in page
    chosen = {"_selected_action": "tenant:<b>7"}
    assert (
        'value="20"' in admin_client.post(LIMITS, {**chosen, "action": "resize"}).content.decode()
    )
    assert "running=1 rate=5/60s" in post(**chosen, action="resize", post="yes", rate="5/M")
    assert "back to the size in the code" in post(**chosen, action="reset")
    assert LogEntry.objects.count() == 3 and not LimitSize.objects.exists()


def test_changing_a_size_has_a_permission_of_its_own(client, django_user_model):
    user = django_user_model.objects.create_user("staff", is_staff=True)
    ours = Permission.objects.filter(content_type__app_label="django_zmsched")
    user.user_permissions.set(ours.exclude(codename="change_limitkey"))
    client.force_login(user), tenant.set("a", running=5)
    reset = {"action": "reset", "_selected_action": "tenant:a"}
    page = text_of(client.get(LIMITS))
    assert "running=5" in page and "by code" in page and "Reset" not in page
    assert client.post(LIMITS, reset).status_code == 403
    user.user_permissions.set(ours.filter(codename="change_limitkey"))
    assert client.post(LIMITS, reset).status_code == 302 and not LimitSize.objects.exists()


@pytest.mark.parametrize("typed", [("tenant", "7"), (" Tenant", "7 "), ("tenant:7",)])
def test_the_command_sets_lists_and_unsets_a_size(typed):
    assert "tenant:7 now has running=9" in zmsched("set-limit", *typed, "--running", 9)
    [own] = json.loads(zmsched("limits", "--json"))["resized"]
    assert (own["key"], own["policy"], own["set_by"]) == ("tenant:7", "running=9", "command")
    assert "by the zmsched command" in zmsched("limits", "TENANT")
    assert "is back" in zmsched("unset-limit", *typed)
    assert "no size of its own" in zmsched("unset-limit", *typed)


@pytest.mark.parametrize(
    ("typed", "why"),
    [
        (("tenat", "7", "--running", 2), "no limit is named 'tenat'.*tenant"),
        (("tenant", "--running", 2), "name one"),
        (("api", "7", "--running", 2), "has no keys"),
        (("api", "--running", 0), "running must be"),
        (("api",), "running or rate"),
    ],
)
def test_the_command_refuses_a_wrong_size(typed, why):
    with pytest.raises(CommandError, match=why):
        zmsched("set-limit", *typed)


def test_a_workflow_lists_its_clean_ups_and_the_cancel_question_names_them(admin_client):
    sent = scenes.ran(book.enqueue())
    page = text_of(admin_client.get(url := f"{ROOT}job/{sent.id}/change/"))
    assert "Clean-ups seat mail is enqueued if the job is cancelled or starts over" in page
    assert "hotel mail" not in page and scenes.SECRET not in page
    question = admin_client.post(f"{ROOT}job/", {"action": "cancel", "_selected_action": sent.id})
    assert "Cancelling enqueues 1 clean-up: seat (mail)." in text_of(question)
    assert "seat (mail)" in zmsched("cancel", sent.id)
    assert "seat mail was enqueued at" in text_of(admin_client.get(url))
    assert "was enqueued at" in zmsched("explain", sent.id)
