"""Encrypts users' texts on their way into the tables. The statements never know of it.

A job is encrypted if its claim says so, which `JobExecution.decrypt` sees to. Rows and model
instances keep the encrypted texts, so a replica without the key can still copy and save them.
"""

from collections.abc import Sequence
from dataclasses import replace
from uuid import UUID

from django.db.models import Q, QuerySet
from django.db.models.functions import Left

from .. import encryption
from ..declare import followers, jobspec, registry
from ..declare.definition import Definition
from ..declare.results import NEVER_RETURNED, PENDING
from ..encryption import encrypt
from ..models import Job
from . import transitions as to
from .records import Checkpoint, Claim, Failure, Row, StepWrite
from .transitions import Transition

#: A schedule with this payload has nothing to hide, and so needs no key.
NO_PAYLOAD = "{}"
#: Matches the jobs whose rows are encrypted.
ENCRYPTED = Q(payload_json__startswith=encryption.PREFIX)


def is_wanted(name: str) -> bool:
    """Whether the code says that jobs of this name are encrypted."""
    spec = registry.spec_named(name)
    return spec.encrypted if spec else jobspec.is_encrypted_by_default()


def secrecy(jobs: QuerySet[Job]) -> list[tuple[UUID, str, bool]]:
    """Return each job's id and name, and whether its row or the code has it encrypted."""
    found = jobs.values_list("pk", "name", Left("payload_json", len(encryption.PREFIX)))
    return [(id, name, encryption.is_encrypted(its) or is_wanted(name)) for id, name, its in found]


def new_row(row: Row) -> Row:
    return row | {e: encrypt(row[e]) for e in ("payload_json", "metadata_json") if e in row}


def schedule(new: Definition, is_secret: bool, stored: str = "") -> Definition:
    """Return a definition as it is to be stored. `stored` is the payload that its row has now."""
    if not is_secret or new.payload_json == NO_PAYLOAD:
        return new
    # No two encryptions are alike, and saving the same payload again must change nothing.
    is_same = encryption.is_under_first_key(stored) and encryption.shown(stored) == new.payload_json
    return replace(new, payload_json=stored if is_same else encrypt(new.payload_json))


def of_claim(claim: Claim, text: str) -> str:
    """Encrypt a text if it belongs to a run of an encrypted job."""
    return encrypt(text) if claim.is_encrypted else text


def result(text: str) -> str:
    # Statements look for these two placeholders, and they hold nothing of the user's.
    return text if text in (PENDING, NEVER_RETURNED) else encrypt(text)


def checkpoint(write: StepWrite) -> Checkpoint:
    """Return the checkpoint of this write as it is to be stored."""
    point = write.point
    if not write.claim.is_encrypted:
        return point
    # Whoever cancels the workflow has to enqueue its clean-up, and may have no key.
    how = followers.encrypted if write.call.kind == "cleanup" else encrypt
    return point._replace(
        result_json=point.result_json and how(point.result_json),
        error_text=point.error_text and encrypt(point.error_text),
    )


def transitions(plain: Sequence[Transition]) -> Sequence[Transition]:
    """Return the transitions, with the texts of those of encrypted jobs encrypted."""
    if not encryption.fingerprints():
        return plain
    return [_transition(each) if each.claim.is_encrypted else each for each in plain]


def _transition(plain: Transition) -> Transition:
    fate = plain.fate
    if fate is to.DONE and not (plain.result_json or plain.detail_json):
        return plain
    if isinstance(fate, to.Retried | to.Snoozed) and (revision := fate.revision):
        payload_json = encrypt(revision.payload_json)
        fate = replace(fate, revision=revision._replace(payload_json=payload_json))
    elif isinstance(fate, to.SetBack | to.Split) and fate.cause:
        fate = replace(fate, cause=_failure(fate.cause))
    return replace(
        plain,
        fate=fate,
        result_json=plain.result_json and result(plain.result_json),
        detail_json=plain.detail_json and encrypt(plain.detail_json),
        failure=plain.failure and _failure(plain.failure),
    )


def _failure(plain: Failure) -> Failure:
    return plain._replace(traceback=encrypt(plain.traceback), message=encrypt(plain.message))
