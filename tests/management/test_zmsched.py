import io
import json
from datetime import UTC, datetime, timedelta

import pytest
from django.core.management import CommandError, call_command

from django_zmsched.models import Job, Lease, LimitKey, PausedQueue, Schedule
from django_zmsched.reports import reading, words
from django_zmsched.store import db
from django_zmsched.store.jobs import changes, lifecycle
from tests.app import tasks
from tests.support import scenes
from tests.support.scenes import SECRET, fresh


@pytest.fixture
def zmsched(db, clock):
    def call(*arguments, **streams):
        output = io.StringIO()
        call_command("zmsched", *map(str, arguments), stdout=output, **streams)
        return json.loads(output.getvalue()) if "--json" in arguments else output.getvalue()

    return call


@pytest.fixture
def refusal(zmsched):
    def call(*arguments):
        with pytest.raises(CommandError) as caught:
            zmsched(*arguments)
        return caught.value.returncode, str(caught.value)

    return call


@pytest.mark.parametrize(
    "other",
    [{"jobs": []}, {"jobs": ["record"]}, {"queues": ["mail"]}, {"schedules": {}}],
    ids=["no jobs", "fewer jobs", "fewer queues", "fewer schedules"],
)
def test_health_fails_if_no_other_replica_does_a_troubled_ones_work(refusal, other):
    scenes.replica("stuck", trouble="it hangs", schedules={"nightly": "f"})
    scenes.replica("fit", **{"schedules": {"nightly": "f"}, **other})
    assert refusal("health") == (1, "Some work has no other replica to do it. stuck: it hangs")


def test_health_needs_a_live_replica_without_trouble(zmsched, refusal):
    scenes.replica("gone", silent=True)
    scenes.replica("celery", fleet=True)
    assert refusal("health") == (1, "No replica is running. Start one with manage.py runscheduler.")
    scenes.replica("stuck", trouble="a handler is stuck")
    assert refusal("health") == (1, "No replica is working. stuck: a handler is stuck")
    scenes.replica("fit")
    assert zmsched("health", "--json")["healthy"] is True


def test_status(zmsched):
    scenes.replica()
    scenes.due(queue="mail")
    assert zmsched("status").startswith("Work is flowing.\n\nQUEUE ")
    scenes.due("unknown", queue="mail")
    status = zmsched("status", "--json")
    assert [problem["level"] for problem in status["problems"]] == ["error"]
    [mail] = [queue for queue in status["queues"] if queue["name"] == "mail"]
    assert (mail["counts"]["due"], mail["oldest_due_at"]) == (2, "2026-01-14T10:00:00+00:00")


def test_next(zmsched, refusal):
    options = "--time-zone=Europe/Berlin", "--after=2026-03-28 12:00Z", "--count=2", "--json"
    instants = zmsched("next", "30 2 * * *", *options)
    assert instants == ["2026-03-29T03:30:00+02:00", "2026-03-30T02:30:00+02:00"]
    assert "Thu  2026-01-15 00:00:00+00:00  in 14 h" in zmsched("next", "@daily")
    code, message = refusal("next", "61 * * * *")
    assert (code, "minute field" in message) == (2, True)


@pytest.mark.parametrize(
    "typed",
    [
        "2027-03-01T09:00Z",
        "2027-03-01 09:00:00z",
        " 2027-03-01  09:00 UTC ",
        "2027-03-01t10:00+01:00",
        "2027-03-01 10:00:00.000 +0100",
        "2027-03-01 04:00 -05",
    ],
)
def test_dates_as_people_type_them(typed):
    assert reading.read_instant(typed) == datetime(2027, 3, 1, 9, tzinfo=UTC)


@pytest.mark.parametrize("hour", [0, 1], ids=["CEST", "CET"])
def test_a_date_is_read_as_it_was_printed(settings, hour):
    settings.TIME_ZONE = "Europe/Berlin"
    half_past_two = datetime(2027, 10, 31, hour, 30, tzinfo=UTC)
    assert reading.read_instant(words.stamp(half_past_two)) == half_past_two


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [("2027-03-01 09:00", "no time zone"), ("2027-03-01", "no time zone"), ("soon", "not a date")],
)
def test_bad_dates(refusal, typed, complaint):
    assert complaint in refusal("move", "key", "--due-at", typed)[1]


def test_jobs(zmsched):
    dead, keyed = scenes.dead(), scenes.later(dedupe_key="\x1b[2J")
    assert [job["id"] for job in zmsched("jobs", "--state=dead", "--json")] == [str(dead.pk)]
    table = zmsched("jobs", "--count=1")
    assert str(keyed.pk) in table
    assert "1 of 2" in table
    assert "\x1b" not in table
    assert SECRET not in json.dumps(zmsched("jobs", "--json"))


def test_explain_tells_why_a_job_is_not_claimed(zmsched, refusal):
    scenes.due(dedupe_key="k")
    assert "no live replica handles record on queue default" in zmsched("explain", "k")
    scenes.replica()
    assert "waiting for a free slot" in zmsched("explain", "k")
    zmsched("pause", "--queue=default")
    assert "queue default is paused" in zmsched("explain", "k")
    assert refusal("explain", "other")[0] == 1


def test_explain_tells_of_a_cancel_that_came_too_late(zmsched, refusal):
    scenes.ran(scenes.due(dedupe_key="k"))
    assert refusal("cancel", "k")[0] == 1
    [job] = zmsched("explain", "k", "--json")
    assert job["explanation"] == "Done, at attempt 1. A request to cancel it came too late."
    assert [each["event"] for each in job["timeline"]] == [
        "enqueued",
        "started",
        "done",
        "cancel-too-late",
    ]


def test_explain_follows_a_relayed_job(zmsched):
    scenes.replica()
    job = scenes.changed(scenes.due(), state="running", replica="web-1")
    assert "Claimed, not published" in zmsched("explain", job.pk)
    now, minute = db.now(), 60
    lifecycle.fail_to_publish(job, now, minute, "OSError")
    changes.save([job], now)
    assert "the transport raised OSError" in zmsched("explain", job.pk)
    lifecycle.publish(job, now, minute)
    changes.save([job], now)
    assert "Published, not picked up" in zmsched("explain", job.pk)


def test_enqueue(zmsched, refusal):
    arguments = "enqueue", "record", '{"key": "a"}', "--dedupe-key=k", "--json"
    assert [zmsched(*arguments)["created"] for _ in range(2)] == [True, False]
    for wrong in ["recrod"], ["record"], ["record", "{"], ["record", "[1]"]:
        assert refusal("enqueue", *wrong)[0] == 2
    assert Job.objects.get().payload == {"key": "a"}


def test_move_run_cancel_and_replay(zmsched):
    dead, job = scenes.dead(), scenes.later(dedupe_key="k")
    zmsched("move", "k", "--due-at", "2027-03-01 09:00Z")
    assert fresh(job).due_at == datetime(2027, 3, 1, 9, tzinfo=UTC)
    zmsched("run", job.pk)
    assert fresh(job).stage == "ready"
    zmsched("cancel", "k")
    zmsched("replay", dead.pk)
    assert (fresh(job).state, fresh(dead).state) == ("cancelled", "pending")


def test_an_action_never_guesses_its_jobs(zmsched, refusal):
    one, other = scenes.later(dedupe_key="k"), tasks.fail.using(dedupe_key="k").enqueue()
    for arguments in ["k"], [], ["--name=record"], ["k", "--all"], [""], ["--all", "--name="]:
        assert refusal("cancel", *arguments)[0] == 2
    for arguments in ["cancel"], ["run"], ["move", "--due-at=2030-01-01 00:00Z"]:
        assert "--all needs a filter" in refusal(*arguments, "--all")[1]
    assert "did you mean 'record'" in zmsched("cancel", "--all", "--name=Record")
    assert refusal("cancel", "missing")[0] == 1
    zmsched("cancel", "k", "--name=record")
    assert (fresh(one).state, fresh(other).state) == ("cancelled", "pending")


def test_moving_many_leaves_and_names_those_that_would_expire(zmsched, refusal):
    expiring, free = scenes.later(expires=db.now() + timedelta(days=401)), scenes.later()
    code, message = refusal("move", "--all", "--state=LATER ", "--due-at=2030-01-01 00:00Z")
    assert code == 1 and message.startswith("Moved 1 job. 1 job was left")
    assert str(expiring.pk) in message
    assert (fresh(expiring).due_at.year, fresh(free).due_at.year) == (2027, 2030)


def test_each_word_of_the_state_column_is_a_filter(zmsched):
    retrying = scenes.ran(tasks.fail.enqueue())
    held = scenes.changed(scenes.due(), stage="held", limit_key="crm")
    claimed = scenes.changed(scenes.due(), state="running", replica="web-1")
    later, due = scenes.later(), scenes.due()
    for word, expected in {
        "retrying": [retrying],
        "later": [retrying, later],
        "held": [held],
        "due": [due],
        "claimed": [claimed],
    }.items():
        found = zmsched("jobs", f"--state={word}", "--json")
        assert [job["id"] for job in found] == [str(job.pk) for job in expected]


def test_explain_names_the_job_that_holds_up_an_ordered_key(zmsched):
    scenes.replica()
    LimitKey.objects.create(key="book", policy="ordered", idle_at=db.now())
    first = scenes.changed(scenes.ran(tasks.fail.enqueue()), limit_key="book")
    second = scenes.changed(scenes.due(), stage="held", limit_key="book")
    assert f"First in order is {first}, which is retrying." in zmsched("explain", second.pk)
    scenes.changed(second, name="gone")
    assert "no live replica handles gone" in zmsched("explain", second.pk)


def test_a_job_that_nobody_handles_does_not_put_its_queue_behind(zmsched, clock):
    scenes.replica()
    scenes.due("unknown")
    clock.advance(120)
    [problem] = zmsched("status", "--json")["problems"]
    assert problem["text"].startswith("No live replica handles unknown")


def test_a_durable_schedule_whose_job_died_says_so(zmsched):
    scenes.replica(schedules={"nightly": "f"})
    row, dead = scenes.coded_schedule(job_name="fail"), scenes.dead()
    Schedule.objects.filter(pk=row.pk).update(last_job_id=dead.pk)
    scenes.run(outcome="enqueued", job_id=dead.pk)
    assert zmsched("schedules", "--json")[0]["last_outcome"] == "dead"
    assert "The last run of schedule nightly did not succeed" in zmsched("status")


def test_all_that_match_with_a_progress_bar(zmsched, monkeypatch):
    monkeypatch.setattr(db, "BATCH", 2)
    for queue in ["mail"] * 3 + ["other"]:
        scenes.later(queue=queue)
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    assert zmsched("cancel", "--all", "--queue=mail", "--json", stderr=terminal)["changed"] == 3
    assert "] 2/3" in terminal.getvalue()
    assert Job.objects.get(state="pending").queue == "other"


def test_schedules_pause_resume_and_run(zmsched, refusal):
    row = scenes.coded_schedule()
    assert refusal("run", "nightly")[0] == 1
    for subcommand in ("pause", "run"):
        assert "did you mean 'nightly'" in refusal(subcommand, "Nightly")[1]
    scenes.replica(schedules={"nightly": "f"})
    assert [zmsched("pause", "nightly", "--json")["changed"] for _ in range(2)] == [1, 0]
    assert zmsched("schedules", "--json")[0]["state"] == "paused"
    zmsched("resume", "nightly")
    scenes.run(outcome="missed")
    assert "active  2026-01-15 02:30:00 UTC  missed" in zmsched("schedules")
    assert refusal("run", "nightly", "--queue=mail")[0] == 1
    zmsched("run", " nightly ")
    assert fresh(row).run_requested


def test_pause_and_resume_a_queue(zmsched):
    zmsched("pause", "--queue=default")
    assert PausedQueue.objects.get().name == "default"
    zmsched("resume", "--queue=default")
    assert not PausedQueue.objects.exists()


def test_leases_and_release(zmsched, refusal):
    scenes.held_lease()
    assert "nightly  web-1   held   1 min" in zmsched("leases")
    zmsched("release", "nightly")
    assert Lease.objects.get().released
    assert refusal("release", "nightly")[0] == 1


def test_prune(zmsched, clock):
    scenes.ran(scenes.due())
    kept = scenes.later()
    clock.advance(timedelta(days=8))
    assert zmsched("prune", "--json")["changed"] >= 1
    assert list(Job.objects.all()) == [kept]


def test_schedules_are_searched_in_any_case(zmsched):
    scenes.coded_schedule("Nightly"), scenes.coded_schedule("other")
    assert [each["name"] for each in zmsched("schedules", " nIGHT ", "--json")] == ["Nightly"]
