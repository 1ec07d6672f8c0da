"""Examples that come from users' moves, and undoing them."""

import json
import time
from contextlib import closing
from datetime import date

import pytest

from milter_nb.dataset.label_rules import Outcome
from milter_nb.report.figures import make_report
from milter_nb.report.wording import format_summary
from milter_nb.samples import generate_sample_mail
from milter_nb.stats.daily import MAIL_FILE, DayCounter, read_totals

SPAM, HAM = generate_sample_mail(True, 70), generate_sample_mail(False, 70)
SPAM_HEADERS = b"X-Spam-Flag: YES\nX-Spam-Status: Yes, verdict=spam\n"
HAM_HEADERS = b"X-Spam-Flag: NO\nX-Spam-Status: No, verdict=ham\n"
ANN = "ann@example.org"


def run_undo(training_site, since):
    return training_site.run_training(user=ANN, undo_since=since, corrections=True).undone


@pytest.mark.parametrize(("move_count", "expected"), [(50, "spam move"), (51, "spam bulk move")])
def test_over_fifty_moves_in_an_hour_are_all_demoted_across_runs(training_site, move_count, expected):
    training_site.spool_moves("ann", "spam", *SPAM[:30], seconds_ago=3000)
    training_site.spool_moves("bob", "spam", *SPAM[:30], seconds_ago=3000)
    training_site.run_training(corrections=True)
    training_site.spool_moves("ann", "spam", *SPAM[30:move_count])
    training_site.run_training(corrections=True)
    assert (training_site.list_labels("ann"), training_site.list_labels("bob")) == (
        [expected] * move_count,
        ["spam move"] * 30,
    )


def test_moves_outside_the_bulk_hour_keep_explicit_priority(training_site):
    training_site.spool_moves("ann", "spam", SPAM[0], seconds_ago=9000)
    training_site.spool_moves("ann", "ham", *HAM[:60], seconds_ago=4000)
    training_site.spool_moves("ann", "spam", SPAM[1])
    training_site.run_training(corrections=True)
    assert training_site.warnings == [
        f"Corrections from {ANN}: 2 spam, 60 ham.",
        f"Over 50 moves in an hour: 60 from {ANN} count only as guesses.",
    ]
    assert training_site.list_labels("ann") == ["ham bulk move"] * 60 + ["spam move"] * 2


def test_single_message_files_are_never_demoted(training_site):
    training_site.run_training(spam=[*map(training_site.write_file, SPAM[:55])], user=ANN)
    assert training_site.list_labels("ann") == ["spam named alone"] * 55


def test_an_append_to_the_inbox_is_learned_only_for_mail_that_was_in_junk(training_site):
    training_site.spool_moves("ann", "spam", HAM[0], seconds_ago=5)
    training_site.spool_moves(
        "ann", "ham", HAM[0], SPAM_HEADERS + HAM[1], HAM_HEADERS + HAM[2], HAM[3], appended=True
    )
    assert training_site.run_training(corrections=True).outcome_counts[Outcome.SKIPPED] == 2
    assert training_site.list_labels("ann") == ["ham append"] * 2


def test_a_mailbox_migration_creates_no_explicit_labels(training_site):
    training_site.spool_moves("ann", "spam", *SPAM[:5], SPAM_HEADERS + SPAM[5], appended=True, seconds_ago=60)
    training_site.run_training(corrections=True)
    training_site.spool_moves("ann", "ham", *HAM, appended=True)
    training_site.run_training(corrections=True)
    assert training_site.list_labels("ann") == ["spam bulk append"] * 5


def test_the_latest_user_action_wins_regardless_of_import_order(training_site):
    training_site.run_training(ham=[training_site.write_file(HAM[0])], user=ANN)
    training_site.spool_moves("ann", "spam", HAM[0], seconds_ago=60)
    training_site.run_training(corrections=True)
    assert training_site.list_labels("ann") == ["ham named alone"]
    training_site.spool_moves("ann", "spam", HAM[0], *SPAM)
    training_site.deliver_message("ann", HAM[0])
    training_site.run_nightly()
    assert training_site.list_labels("ann") == ["spam bulk move"] * 71


@pytest.mark.parametrize("flag", [SPAM_HEADERS, b"X-Spam-Flag: YES\n", HAM_HEADERS + b"x-spam-flag:\n yes\n"])
def test_unread_mail_that_any_flag_put_in_junk_is_not_learned(training_site, flag):
    path = training_site.deliver_message("ann", flag + SPAM[0], ".Junk", flags="")
    for _ in range(2):  # The second run uses the scan cache.
        training_site.run_nightly()
        assert training_site.list_labels() == []
    path.rename(f"{path}S")
    training_site.run_nightly()
    assert training_site.list_labels() == ["spam scan"]


def test_undo_restores_what_was_replaced_and_the_scan_respects_it(training_site):
    junk_path = training_site.deliver_message("ann", SPAM[0], ".Junk")
    training_site.run_nightly()
    since = time.time()
    junk_path.unlink()
    for raw in SPAM[:2]:
        training_site.deliver_message("ann", raw)
    training_site.spool_moves("ann", "ham", SPAM[0])
    training_site.spool_moves("bob", "ham", HAM[0])
    training_site.run_training(corrections=True)
    training_site.spool_moves("ann", "ham", SPAM[1])  # Still in the spool.
    assert run_undo(training_site, since) == (2, 1)
    assert run_undo(training_site, since) == (0, 0)
    training_site.run_nightly()
    assert (training_site.list_labels("ann"), training_site.list_labels("bob")) == (
        ["spam scan"],
        ["ham move"],
    )
    training_site.spool_moves("ann", "ham", *SPAM[:2])
    training_site.run_training(corrections=True)
    assert training_site.list_labels("ann") == ["ham move"] * 2


def test_undo_reverts_several_label_changes(training_site):
    timestamps = []
    for label in ["spam", "ham"] * 6:
        timestamps.append(time.time())
        training_site.spool_moves("ann", label, SPAM[0])
        training_site.run_training(corrections=True)
    for index, expected in ((11, ["spam move"]), (8, ["ham move"]), (1, ["spam move"]), (0, [])):
        run_undo(training_site, timestamps[index])
        assert training_site.list_labels("ann") == expected


def test_misclassifications_are_counted_once_and_survive_forget(training_site):
    training_site.spool_moves("ann", "ham", SPAM_HEADERS + HAM[0])
    training_site.spool_moves("ann", "spam", HAM_HEADERS + SPAM[0], SPAM_HEADERS + SPAM[1])
    training_site.deliver_message("ann", HAM_HEADERS + SPAM[0], ".Junk")
    training_site.deliver_message("ann", HAM_HEADERS + SPAM[2], ".Junk")
    training_site.deliver_message("ann", HAM_HEADERS + HAM[1])
    training_site.run_nightly()
    training_site.run_training(forget=[training_site.write_file(HAM[0])])
    training_site.run_nightly()
    assert dict(read_totals(training_site.settings)) == {"rescued": 1, "junked": 2}


def test_moves_of_unscored_mail_are_learned_but_not_counted_as_misclassifications(training_site):
    unscored = b"X-Spam-Status: No, verdict=unscored reason=untrained\n"
    training_site.spool_moves("ann", "spam", unscored + SPAM[0], SPAM[1])
    training_site.spool_moves("ann", "ham", unscored + HAM[0], HAM[1], SPAM_HEADERS + HAM[2])
    assert training_site.run_nightly().outcome_counts[Outcome.LEARNED] == 5
    with closing(DayCounter(training_site.settings.live_directory / MAIL_FILE, date.today())) as counter:
        for kind, count in {"ham": 174, "spam": 1, "untrained": 2}.items():
            counter.add(kind, count)
    text = format_summary(make_report(training_site.settings, 2, date.today()))
    assert "rescued 1 (0.57% of legitimate mail) and junked 0 " in text


def test_listing_and_undo_from_the_command_line(fitting_site):
    training_site = fitting_site
    training_site.train_samples()
    score_before = training_site.score_paths(training_site.write_file(HAM[0]))[0]["score"]
    training_site.spool_moves("ann", "spam", *HAM[:60])
    training_site.spool_moves(
        "abe",
        "ham",
        b"From: =?utf-8?q?Zo=C3=AB?= <z@example.net>\nSubject: \x1b[2J" + b"long " * 50 + b"\n\nhi",
    )
    result = training_site.train("--corrections", "--quiet")
    assert f"Corrections from {ANN}: 60 spam, 0 ham.\nOver 50 moves in an hour" in result.stderr

    lines = training_site.run("lessons").stdout.splitlines()
    assert [line.split()[-1] for line in lines[1:4]] == [ANN, "abe@example.org", "owner)"]
    assert lines[1].split()[:5] == ["!", "60", "0", "60", "60"]
    listing = training_site.run("lessons", "--user", "ABE@example.org").stdout
    assert "Zoë <z@example.net>" in listing
    assert "\x1b" not in listing
    assert max(map(len, [*lines, *listing.splitlines()])) <= 80
    objects = [*map(json.loads, training_site.run("lessons", "--json").stdout.splitlines())]
    assert len(objects) == 461
    assert (
        objects[-1].items()
        >= {"owner": "abe@example.org", "label": "ham", "how": "move", "used": True}.items()
    )
    assert training_site.run("lessons", "--json", "--since", "2999-01-01").stdout == ""

    training_site.train("--undo", "--user", "abe@example.org", "--since", objects[-1]["learned"])
    result = training_site.train("--undo", "--user", ANN, "--since", "2020-01-01")
    assert result.stdout == "60 undone, 0 restored\n"
    assert training_site.score_paths(training_site.write_file(HAM[0]))[0]["score"] == score_before
    assert (
        "taught nothing"
        in training_site.train("--undo", "--user", "x@y", "--since", "2020-01-01", status=1).stderr
    )
    assert (
        "ISO 8601" in training_site.train("--undo", "--user", ANN, "--since", "01/02/2020", status=2).stderr
    )
    assert "--since" in training_site.train("--undo", "--user", ANN, status=2).stderr


@pytest.mark.parametrize(
    "header",
    [
        b"X-Spam-Flag: YES\n",
        HAM_HEADERS + b"X-Spam-Flag: YES\n",
        b"Received: from a (a [192.0.2.7]) by mx.example.org (Postfix) with ESMTP id 1A\n" + SPAM_HEADERS,
    ],
    ids=["no verdict", "our ham verdict", "forged verdict"],
)
def test_an_append_with_a_sender_supplied_flag_is_not_a_correction(training_site, header):
    training_site.spool_moves("ann", "ham", header + SPAM[0], appended=True)
    training_site.run_training(corrections=True)
    assert training_site.list_labels() == []


def test_an_append_of_spam_that_other_owners_labeled_is_not_a_correction(training_site):
    training_site.run_training(spam=[training_site.write_folder(SPAM[:1])])
    training_site.spool_moves("bob", "spam", SPAM[1], seconds_ago=5)
    training_site.spool_moves("ann", "ham", *SPAM[:2], appended=True)
    training_site.run_training(corrections=True)
    assert training_site.list_labels() == ["spam folder", "spam move"]
