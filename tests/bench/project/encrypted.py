from django_zmsched import job
from tests.bench.ledger import ledger


@job(name="bench.encrypted", encrypted=True)
def encrypted(n: int) -> None:
    ledger.note(n)


@job(name="bench.encrypted_echo", encrypted=True)
def encrypted_echo(n: int) -> int:
    ledger.note(n)
    return n
