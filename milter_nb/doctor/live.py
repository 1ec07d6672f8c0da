"""Passes test messages through the running milter, and checks what it has written to the live directory."""

import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from milter_nb.auth.dkim import SIGNED_TEST_MESSAGE
from milter_nb.config import DAY, QUEUE_ID, Settings
from milter_nb.doctor.findings import Finding, make_error, make_ok
from milter_nb.errors import ServerError
from milter_nb.message.reader import GTUBE
from milter_nb.message.status_header import parse_status
from milter_nb.milter import codec
from milter_nb.milter.client import build_commands
from milter_nb.senders.correspondents import CorrespondentStore
from milter_nb.server.address import request_headers
from milter_nb.server.tagger import TEST_QUEUE_ID
from milter_nb.stats.last_error import read_last_error
from milter_nb.store.model_file import read_summary

_MESSAGE_TEMPLATE = b"From: postmaster@localhost\nSubject: A test from milter-nb doctor\n\n%s\n"


def check_milter(settings: Settings) -> Iterator[Finding]:
    try:
        gtube, plain = (_fetch_headers(settings, _MESSAGE_TEMPLATE % body) for body in (GTUBE, b"Hello."))
        reply = _fetch_headers(settings, b"In-Reply-To: <doctor@localhost>\n" + _MESSAGE_TEMPLATE % b"Hello.")
        signed = _fetch_headers(settings, _build_signed_message(settings))
    except ServerError as error:
        is_denied = isinstance(error.__cause__, PermissionError)
        remedy = "`systemctl enable --now milter-nb`, and see `journalctl -u milter-nb`."
        yield make_error(
            f"No milter answers on {settings.listen}: {error.__cause__}.",
            "Run doctor as root." if is_denied else remedy,
        )
        return
    _, _, flag, status = settings.header_names
    if gtube.get(flag) != "YES":
        yield make_error(
            f"The milter on {settings.listen} wrote {', '.join(gtube) or 'no headers'}, not {flag}: YES.",
            "`systemctl reload milter-nb`, and check that no other program has that socket.",
        )
        return
    yield make_ok(f"The milter on {settings.listen} flags the GTUBE test message.")
    verdict = parse_status(plain.get(status, "").encode())
    if verdict and verdict.verdict != "unscored":
        yield make_ok("It scores ordinary mail.")
    elif not verdict or verdict.reason != "untrained":
        yield make_error(
            f"It cannot score: {status}: {plain.get(status)}",
            f"Let its user enter {settings.db} and read the table there. See `journalctl -u milter-nb`.",
        )
    elif (summary := read_summary(Path(settings.db))) and not any(
        settings.count_missing_examples(summary.model, summary.spam, summary.ham)
    ):
        yield make_error(
            f"It says that it is untrained, though {settings.db} is not.",
            "`systemctl reload milter-nb`, and check that it is given the same db.",
        )
    if verdict and verdict.reason != "error":
        yield _check_status("replies", reply.get(status, ""))
        yield _check_status("signed mail", signed.get(status, ""))


def check_correspondents(settings: Settings) -> Iterator[Finding]:
    with closing(CorrespondentStore(settings)) as correspondents:
        if correspondents.exists():
            correspondents.check_integrity()
            yield make_ok("The correspondents file is intact.")


def check_recent_errors(settings: Settings) -> Iterator[Finding]:
    error = read_last_error(settings)
    if error and error.timestamp > time.time() - DAY:
        formatted_time = time.strftime("%Y-%m-%d %H:%M", time.localtime(error.timestamp))
        yield make_error(
            f"The milter had an internal error at {formatted_time}, so mail may have passed unscored: "
            f"{error.description}.",
            f"See `journalctl -u milter-nb`. Once the cause is fixed, `rm {error.path}`",
        )
    else:
        yield make_ok("The milter has recorded no internal error in the last 24 hours.")


def _check_status(description: str, header_value: str) -> Finding:
    """Check the status header that the milter gave the test message of this `description`."""
    status = parse_status(header_value.encode())
    if (
        status
        and status.reason != "error"
        and (status.authentication.dkim or "none").startswith(("aligned:", "none"))
    ):
        return make_ok(f"It handles {description}.")
    return make_error(
        f"It fails on {description}: {header_value or 'no status'}.", "See `journalctl -u milter-nb`."
    )


def _build_signed_message(settings: Settings) -> bytes:
    """The milter has this message's key built in, so verifying it needs no DNS."""
    if not settings.trusted_authserv_ids:
        return SIGNED_TEST_MESSAGE
    authserv_id = settings.trusted_authserv_ids[0].encode().replace(QUEUE_ID.encode(), b"/" + TEST_QUEUE_ID)
    return b"Authentication-Results: %s; dkim=pass header.d=example.org\n" % authserv_id + SIGNED_TEST_MESSAGE


def _fetch_headers(settings: Settings, raw: bytes) -> dict[str, str]:
    """Return the headers that the milter adds to `raw`. TEST_QUEUE_ID excludes it from the statistics."""
    *commands, end = build_commands(raw)
    return request_headers(settings.listen, [*commands, (codec.MACROS, b"Ei\0%s\0" % TEST_QUEUE_ID), end])
