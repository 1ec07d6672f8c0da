"""Correspondents from Sent folders."""

import os
import time
from email.utils import formatdate

import pytest

from milter_nb.config import DAY
from milter_nb.ingest.sent_scan import scan_sent_folders
from milter_nb.scoring.scorer import Scorer
from milter_nb.sources.maildir import ConfinedMaildir
from tests.support.messages import KIM, LEE, add_delivery_headers, add_dkim_pass, build_message


@pytest.fixture
def add_sent_message(trained):
    """Return a function that adds a message from Kim to the Sent folder."""
    sent_directory = trained.root / "mail/example.org/kim/.Sent/cur"
    sent_directory.mkdir(parents=True)
    trained.configure(scan_sent=[f"{trained.root}/mail/{{domain}}/{{user}}/.Sent"], spam_threshold=0.9)

    def add_message(*fields, days=0, raw=None, spam=False):
        date = f"Date: {formatdate(time.time() - days * DAY)}"
        path = sent_directory / f"{len(os.listdir(sent_directory))}:2,S"
        path.write_bytes(raw or build_message(KIM, "Message-ID: <1@example.org>", date, *fields, spam=spam))

    return add_message


def get_reasons(site, *names, user=KIM):
    scorer = Scorer(site.settings)
    mail = (
        add_dkim_pass(build_message(f"{name}@example.net", "In-Reply-To: <1@example.org>")) for name in names
    )
    return " ".join(scorer.score(raw, user).reason.replace("untrained", "-") for raw in mail)


def test_the_scan_records_only_the_recipients_of_the_users_own_mail(trained, add_sent_message):
    add_sent_message(
        'To: "Doe, Ann" <Ann@example.net>,\n (x@example.net) bob@example.net', "Bcc: team: cy@example.net;"
    )
    add_sent_message("Cc: old@example.net", days=40)
    add_sent_message("To: older@example.net", days=400)
    add_sent_message("To: short@example.net", spam=True)
    add_sent_message("To: away@example.net", "Auto-Submitted: auto-replied")
    add_sent_message(
        raw=add_delivery_headers(build_message("eve@example.net", "To: filed@example.net", spam=False))
    )
    trained.train()
    assert get_reasons(trained, "ann", "bob", "cy", "old") == "reply reply reply correspondent"
    assert get_reasons(trained, "x", "older", "short", "away", "filed") == "- - reply - -"
    assert get_reasons(trained, "ann", user=LEE) == "-"


@pytest.mark.parametrize(("ham_count", "expected"), [(1, "reply -"), (5, "reply reply")])
def test_spam_earns_nothing_on_a_day_when_most_mail_was_spam(trained, add_sent_message, ham_count, expected):
    for _ in range(ham_count):
        add_sent_message("To: ann@example.net")
    for _ in range(5):
        add_sent_message("To: victim@example.net", spam=True)
    scan_sent_folders(trained.settings)
    assert get_reasons(trained, "ann", "victim") == expected


def test_only_new_files_are_read(trained, add_sent_message, monkeypatch):
    read, original_read = [], ConfinedMaildir.read_messages
    monkeypatch.setattr(
        ConfinedMaildir, "read_messages", lambda self, entry: read.append(entry) or original_read(self, entry)
    )
    for name in "ann", "bob":
        add_sent_message(f"To: {name}@example.net")
        assert scan_sent_folders(trained.settings) == scan_sent_folders(trained.settings) == []
    assert (len(read), get_reasons(trained, "ann", "bob")) == (2, "reply reply")


def test_a_user_with_only_sent_mail_can_be_erased_and_older_mail_is_not_recorded_again(
    trained, add_sent_message
):
    add_sent_message("To: ann@example.net")
    scan_sent_folders(trained.settings)
    trained.configure(scan_sent=[])
    trained.train("--erase-user", KIM)
    trained.configure(scan_sent=[f"{trained.root}/mail/{{domain}}/{{user}}/.Sent"])
    add_sent_message("To: bob@example.net", days=1)
    add_sent_message("To: cy@example.net", days=-1)
    scan_sent_folders(trained.settings)
    assert get_reasons(trained, "ann", "bob", "cy") == "- - reply"
