"""Spam that users forward as attachments."""

import re
import time
from email.utils import formatdate

import pytest

from milter_nb.dataset.label_rules import Outcome
from milter_nb.dataset.parsing import parse_mail
from milter_nb.samples import generate_sample_mail
from milter_nb.stats.daily import read_totals
from milter_nb.store.examples import open_store
from tests.support.dovecot import needs_dovecot, run_dovecot
from tests.support.postfix import needs_postfix, run_postfix

SPAM = generate_sample_mail(True, 6)


def build_report(*originals, protocol="ESMTPSA", login="", sender="ann@example.org", seconds_ago=60):
    login = f"\n\t(Authenticated sender: {login})" if login else ""
    header = (
        f"Return-Path: <{sender}>\nReceived: from laptop (unknown [192.0.2.7]){login}\n"
        f"\tby mx.example.org (Postfix) with {protocol} id 4F1; {formatdate(time.time() - seconds_ago)}\n"
        f"From: {sender}\nSubject: Fwd\nContent-Type: multipart/mixed; boundary=outer\n\n--outer\n\nSee this.\n"
    )
    parts = b"".join(b"--outer\nContent-Type: message/rfc822\n\n" + raw + b"\n" for raw in originals)
    return header.encode() + parts + b"--outer--\n"


def test_the_originals_are_learned_and_not_the_reports(training_site):
    directory = training_site.write_folder([build_report(*SPAM[:2]), build_report(SPAM[2]), SPAM[3]])
    assert training_site.run_training(spam=[directory], reports=True).outcome_counts[Outcome.LEARNED] == 3
    assert ["no message attached" in warning for warning in training_site.warnings] == [True]
    assert (
        training_site.run_training(spam=[training_site.write_folder(SPAM[:3])]).outcome_counts[Outcome.KNOWN]
        == 3
    )
    assert training_site.list_labels() == ["spam report"] * 3


def test_only_a_report_of_a_false_negative_counts_as_junked(training_site):
    statuses = [b"No, verdict=ham", b"No, verdict=unsure", b"No, verdict=unscored", b"Yes, verdict=spam"]
    originals = [b"X-Spam-Status: %s\n%s" % pair for pair in zip(statuses, SPAM, strict=False)]
    training_site.configure(report_mailbox=training_site.create_maildir("spam"))
    training_site.deliver_message("spam", build_report(*originals, SPAM[4]))
    assert training_site.run_nightly().outcome_counts[Outcome.LEARNED] == 5
    assert dict(read_totals(training_site.settings)) == {"junked": 2}


def test_attached_headers_are_not_trusted(training_site):
    forged = b"X-Spam-Status: No, verdict=ham dkim=aligned:bank.example\n" + SPAM[0]
    assert parse_mail(forged).compressed_excerpt != parse_mail(SPAM[0]).compressed_excerpt
    training_site.run_training(spam=[training_site.write_file(build_report(forged))], reports=True)
    with open_store(training_site.db) as store, store.begin_transaction():
        stored = store.get_excerpt(store.list_examples()[0][1])
    assert stored == parse_mail(SPAM[0], is_attached=True).compressed_excerpt


def test_a_folder_of_reports_is_refused_without_the_reports_option(training_site):
    directory = training_site.write_folder([*map(build_report, SPAM[:4]), SPAM[4]])
    for _ in range(2):
        [failure] = training_site.run_training(spam=[directory]).failures
        assert "--reports" in str(failure)
    assert training_site.list_labels() == ["spam folder"]


def test_a_single_report_is_learned_with_a_warning_and_one_among_other_mail_without(training_site):
    training_site.run_training(spam=[training_site.write_folder([build_report(SPAM[0]), *SPAM[1:]])])
    assert training_site.warnings == []
    training_site.run_training(spam=[training_site.write_file(build_report(SPAM[1]))])
    assert ["--reports" in warning for warning in training_site.warnings] == [True]
    assert len(training_site.list_labels()) == 7


def test_the_report_mailbox_accepts_only_authenticated_senders(training_site):
    training_site.configure(report_mailbox=training_site.create_maildir("spam"))
    training_site.deliver_message("spam", build_report(SPAM[0]))
    training_site.deliver_message("spam", build_report(SPAM[1], login="Bob@example.org"), flags="")
    training_site.deliver_message("spam", build_report(SPAM[2], protocol="ESMTP"))
    training_site.deliver_message(
        "spam",
        build_report(SPAM[3], protocol="ESMTP").replace(
            b"From:", build_report()[31:].split(b"From:")[0] + b"From:", 1
        ),
    )
    for _ in range(2):
        training_site.run_nightly()
    assert ["not logged in" in warning for warning in training_site.warnings[:2]] == [True, True]
    assert training_site.warnings[2:] == [
        f"Corrections from {user}@example.org: 1 spam, 0 ham." for user in ("ann", "bob")
    ]
    assert sorted((each.owner, each.label_source) for each in training_site.list_examples()) == [
        ("ann@example.org", "report"),
        ("bob@example.org", "report"),
    ]


def test_an_old_report_overrides_neither_a_later_move_nor_an_undo(training_site):
    mbox = training_site.root / "reports"
    training_site.configure(report_mailbox=mbox)
    from_line = b"From ann@example.org Thu Jan  1 10:00:00 2026\n"
    mbox.write_bytes(from_line + build_report(*SPAM[:2]) + b"\n")
    training_site.run_nightly()
    training_site.run_training(user="ann@example.org", undo_since=0)
    training_site.spool_moves("ann", "ham", SPAM[0])
    mbox.write_bytes(mbox.read_bytes() + from_line + build_report(SPAM[2]))
    training_site.run_nightly()
    assert training_site.list_labels("ann") == ["ham move", "spam report"]


def replace_hop(raw, received):
    return re.sub(rb"(?s)Received:.*?\n(?=From:)", received, raw, count=1)


HIDDEN_HOP = b"Received: by mx.example.org (Postfix) id 4F1\n\tfor <spam@example.org>; 1 Jan 2026 10:00\n"
EXTERNAL_HOP = b"Received: from a (a [192.0.2.7]) by mx.example.org (Postfix) with ESMTP id 4F2\n"
LOOPBACK_HOP = EXTERNAL_HOP.replace(b"192.0.2.7", b"127.0.0.1")
FORWARDING_HOP = b"Received: by mx.example.org (Postfix)\n\tid 4F3; 1 Jan 2026 10:00\n"  # From local(8).
STATUS = b"X-Spam-Status: No, verdict=ham\n"


@pytest.mark.parametrize(
    ("received", "sender", "is_refused"),
    [
        (EXTERNAL_HOP, "", False),
        (EXTERNAL_HOP, "postmaster@example.net", False),
        (EXTERNAL_HOP + HIDDEN_HOP, "ann@example.org", False),
        (LOOPBACK_HOP + EXTERNAL_HOP, "postmaster@example.net", False),
        (LOOPBACK_HOP, "", False),
        (LOOPBACK_HOP, "ann@example.org", True),
        (HIDDEN_HOP, "ann@example.org", True),
        (b"", "ann@example.org", True),
    ],
    ids=["bounce", "notice", "forged", "content filter", "local bounce", "webmail", "hidden", "sent copy"],
)
def test_only_mail_from_the_sites_users_is_refused_as_reports(training_site, received, sender, is_refused):
    messages = [replace_hop(build_report(raw, sender=sender), received) for raw in SPAM[:4]]
    result = training_site.run_training(spam=[training_site.write_folder(messages)])
    assert (len(result.failures), result.outcome_counts[Outcome.LEARNED]) == (
        (1, 0) if is_refused else (0, 4)
    )
    assert training_site.warnings == []


@pytest.mark.parametrize(
    ("received", "expected"),
    [
        (HIDDEN_HOP, ["spam report"]),
        (b"Received: by mx.example.org (Mailer) id 4F1;\n\t1 Jan 2026 10:00\n", ["spam report"]),
        (EXTERNAL_HOP + HIDDEN_HOP, []),
        (LOOPBACK_HOP + HIDDEN_HOP, []),
        (FORWARDING_HOP + EXTERNAL_HOP, []),
        (b"Received: by mx.example.org (Postfix, from userid 33) id 4F1; 1 Jan 2026 10:00\n", []),
        (STATUS + HIDDEN_HOP, []),
        (HIDDEN_HOP + STATUS + HIDDEN_HOP, []),
    ],
    ids=["hidden", "mail_name", "forged", "loopback", "alias", "sendmail", "port 25", "content filter"],
)
def test_a_hidden_session_counts_only_as_our_own_submission_hop(training_site, received, expected):
    training_site.configure(report_mailbox=training_site.create_maildir("spam"))
    training_site.deliver_message("spam", replace_hop(build_report(SPAM[0]), received))
    training_site.run_nightly()
    assert training_site.list_labels("ann") == expected


@needs_postfix
@needs_dovecot
def test_reports_through_postfix_with_smtpd_hide_client_session(training_site):
    """Postfix 3.7 ignores the parameter, and records the login instead."""
    messages = [replace_hop(build_report(raw), HIDDEN_HOP * (index > 1)) for index, raw in enumerate(SPAM)]
    envelope = {"sender": "ann@example.org", "addr": "192.0.2.7"}
    with run_dovecot() as dovecot:
        destination = f"lmtp:inet:127.0.0.1:{dovecot.lmtp_port}"
        with run_postfix(destination, "", smtpd_hide_client_session="yes") as submission:
            submission.send_message(messages[0], "spam@example.org", login="ann", **envelope)
            submission.send_message(
                messages[1], ["spam@example.org", "kim@example.org"], login="ann", **envelope
            )
            submission.wait_for_log("status=sent", 3)
        with run_postfix(destination, "") as mx:
            mx.send_message(messages[2], "spam@example.org", **envelope)
            mx.send_message(messages[3], "spam@example.org", helo="by mx (Postfix) id 1;", **envelope)
            mx.wait_for_log("status=sent", 2)
        training_site.configure(report_mailbox=dovecot.get_maildir("spam@example.org"))
        training_site.run_nightly()
    assert training_site.list_labels("ann") == ["spam report"] * 2
    assert sum("not logged in" in warning for warning in training_site.warnings) == 2
