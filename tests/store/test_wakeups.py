from django_zmsched.store import wakeups


def test_notifications_of_release_1_0_wake_everything_and_our_own_nothing():
    assert wakeups.read([""]) == wakeups.read(["any elsewhere-1"]) == {False}
    assert wakeups.read(["ready elsewhere-1"]) == {True}
    assert wakeups.read([f"any {wakeups._sender()}"]) == set()
