"""`explain --queue-id`. The recipe in docs/requests.md runs it behind Postfix and Dovecot."""

import gzip
import json

import pytest

from milter_nb.samples import generate_sample_mail
from tests.support.mailboxes import make_maildir

[SPAM], [HAM] = generate_sample_mail(True, 1, seed=1), generate_sample_mail(False, 1, seed=1)


def build_received_header(queue_id):
    return (
        b"Received: from a.example (a.example [192.0.2.7])\n\tby mx.example.org (Postfix) with ESMTP id %s\n"
        % queue_id
    )


def build_delivered_message(queue_id, raw):
    return (
        b"X-Spam-Score: -7.250\nX-Spam-Status: No, verdict=ham reason=allow\n"
        + build_received_header(queue_id)
        + raw
    )


@pytest.fixture
def host(trained):
    mail = trained.root / "mail"
    trained.configure(scan_inbox=[f"{mail}/{{user}}"], scan_junk=[f"{mail}/{{user}}/.Junk"])
    make_maildir(
        mail / "ann",
        {f"cur/17000{n:05}.a:2,S": build_delivered_message(b"%06X" % n, HAM) for n in range(2100)},
    )
    make_maildir(mail / "ann/.Junk", {"new/1600000000.spam": build_delivered_message(b"ABC123", SPAM)})
    make_maildir(
        mail / "bob",
        {
            "new/1800000000.forged": build_delivered_message(
                b"111111", build_received_header(b"ABC123") + build_received_header(b"F0F0F0") + HAM
            )
        },
    )
    make_maildir(
        mail / "bob/.Trash",
        {"cur/1500000000.zip:2,": gzip.compress(build_delivered_message(b"4cXk2z0vQzz9", HAM))},
    )
    make_maildir(mail / "cy", {"new/1500000000.older": build_delivered_message(b"ABC123", HAM)})
    return trained


def explain_queue_id(host, *arguments, **options):
    return json.loads(host.run("explain", "--json", "--queue-id", *arguments, **options).stdout)


def test_newest_message_with_a_local_queue_id_is_shown_with_both_verdicts(host):
    result = explain_queue_id(host, " abc123: ")
    assert result["source"].endswith("1600000000.spam")
    assert (result["verdict"], result["delivered"]["verdict"]) == ("spam", "ham")
    output = host.run("explain", "--queue-id", "ABC123").stdout
    assert "Recipient     ann\n" in output
    assert "Delivered as  ham, probability 0.0007, score -7.250, reason=allow\nToday         spam, " in output


def test_other_folders_compressed_files_one_user_and_a_path(host):
    assert "bob/.Trash" in explain_queue_id(host, "4cXk2z0vQzz9")["source"]
    assert explain_queue_id(host, "ABC123", "--user", "cy")["source"].endswith(".older")
    assert (
        explain_queue_id(host, "ABC123", "-", stdin=build_delivered_message(b"ABC123", SPAM))["source"] == "-"
    )


@pytest.mark.parametrize("queue_id", ["F0F0F0", "ABC12"], ids=["written by the sender", "a part of an id"])
def test_a_message_that_is_not_found_can_be_fetched(host, queue_id):
    stderr = host.run("explain", "--queue-id", queue_id, status=1).stderr
    assert f"\ndoveadm fetch -u USER text header Received {queue_id} |" in stderr


def test_usage_errors(site):
    assert "not a queue id" in site.run("explain", "--queue-id", "a;reboot", status=2).stderr
    assert "--queue-id" in site.run("explain", status=2).stderr
    assert "without scan_inbox" in site.run("explain", "--queue-id", "ABC123", status=1).stderr
