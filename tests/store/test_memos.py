from concurrent.futures import ThreadPoolExecutor

from django.db import Error, connection

from django_zmsched.store import memos


def test_one_of_many_reserves_a_memo_and_no_statement_fails(transactional_db):
    """PostgreSQL writes each statement that fails to its log, with the values."""
    failed = []

    def watch(execute, sql, *rest):
        try:
            return execute(sql, *rest)
        except Error:
            failed.append(sql)
            raise

    def reserve(key):
        try:
            with connection.execute_wrapper(watch):
                return memos.reserve(key)
        finally:
            connection.close()

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(reserve, ["key"] * 8)) == [False] * 7 + [True]
    assert failed == [] and memos.read("key") is None
    memos.fill("key", "answer")
    assert not memos.reserve("key") and memos.read("key") == "answer"
