"""A workflow on its page and in the command."""

from datetime import timedelta

import pytest
from django.contrib.auth.models import Permission

from django_zmsched.testing import drain, enqueued
from testproject.marketplace.models import Contract
from testproject.marketplace.tasks import remind, renew
from tests.admin.test_actions import confirm
from tests.admin.test_jobs import JOBS, act
from tests.management.test_zmsched import refusal, zmsched  # noqa: F401


@pytest.fixture
def renewal(db, clock):
    contract = Contract.objects.create(seller="<b>acme", renews_at=clock.now() + timedelta(20))
    sent = renew.using(dedupe_key="renewal:1").enqueue(contract.pk)
    sent.send("unread", "private words"), drain()
    return sent


def test_the_page_shows_steps_children_and_the_wait(admin_client, renewal):
    page = admin_client.get(f"{JOBS}{renewal.pk}/change/").text
    [child] = enqueued(remind)
    assert "Waiting for the event “answer” until" in page and str(child) in page
    assert page.index(">offer<") < page.index(">notice<") < page.index(">remind<")
    assert "&lt;b&gt;acme" in page and "private words" in page and "Run now" not in page
    assert str(renewal) in admin_client.get(f"{JOBS}{child.pk}/change/").text
    listed = [
        str(renewal.pk) in admin_client.get(f"{JOBS}?state={s}").text for s in ("waiting", "due")
    ]
    assert listed == [True, False]


def test_results_and_events_need_the_permission(client, django_user_model, renewal):
    viewer = django_user_model.objects.create(username="viewer", is_staff=True)
    viewer.user_permissions.add(Permission.objects.get(codename="view_job"))
    client.force_login(viewer)
    page = client.get(f"{JOBS}{renewal.pk}/change/").text
    assert ">offer<" in page and "acme" not in page and "private words" not in page
    assert act(client, "send", renewal).status_code == 403


def test_an_operator_sends_an_event(admin_client, renewal):
    question = act(admin_client, "send", renewal)
    assert 'value="answer"' in question.text
    refused = confirm(admin_client, question, name="answer", value="yes")
    assert "write the value like" in refused.text
    assert "“answer” takes {card: str}" in refused.text
    refused = confirm(admin_client, refused, name="answer", value='{"crad": "1"}')
    assert "did you mean &#x27;card" in refused.text
    assert "was sent" in confirm(admin_client, refused, name="answer", value='{"card": "1"}').text
    assert drain() == 1 and renewal.wait(0).result == "renewed"


def test_the_command_explains_and_sends(zmsched, refusal, renewal):  # noqa: F811
    told = zmsched("explain", "renewal:1")
    assert "Waiting for the event" in told and "1 done" in told and "private words" not in told
    steps = zmsched("explain", "renewal:1", "--json")[0]["steps"]
    assert [each["name"] for each in steps] == ["offer", "notice", "remind", "answer"]
    assert "It waits for 'answer'" in zmsched("send", "renewal:1", "Answer")
    assert refusal("send", "renewal:1", "answer", "{card}")[0] == 2
    zmsched("send", " " + str(renewal.pk), "answer", '{"card": "1"}'), drain()
    assert "is done" in refusal("send", "renewal:1", "answer")[1]
