"""Erasure removes everything that came from a user's mailbox."""

import pwd
import shutil
from types import SimpleNamespace

import pytest

from milter_nb.dataset.label_rules import Outcome
from milter_nb.dataset.parsing import parse_mail
from milter_nb.samples import generate_sample_mail
from tests.support.mailboxes import make_maildir

HAM = generate_sample_mail(False, 6)
KIM = "kim@example.org"


def list_remaining_indices(training_site):
    stored = b"".join(path.read_bytes() for path in training_site.db.rglob("*") if path.is_file())
    assert KIM.encode() not in stored
    return [index for index, raw in enumerate(HAM) if parse_mail(raw).compressed_excerpt[-80:] in stored]


def test_shared_examples_are_erased_after_their_mailbox_is_deleted(training_site):
    training_site.configure(scan_inbox=[], scan_junk=[])
    homes = [
        make_maildir(training_site.root / f"home/{name}/Maildir", {"cur/1:2,S": raw})
        for name, raw in (("kim", HAM[0]), ("bob", HAM[1]))
    ]
    saved = training_site.write_folder(
        [b"Return-Path: <>\nDelivered-To: Kim+x@example.org\n" + HAM[2], HAM[3]]
    )
    training_site.run_training(ham=[*homes, saved])
    shutil.rmtree(homes[0])
    result = training_site.run_training(erase=[KIM])
    assert (
        result.outcome_counts[Outcome.FORGOTTEN],
        result.failures,
        list_remaining_indices(training_site),
    ) == (
        2,
        [],
        [1, 3],
    )
    assert ["Could not attribute 1 " in warning for warning in training_site.warnings] == [True]


def test_unattributed_examples_are_found_by_reading_the_mailbox(training_site):
    training_site.run_training(ham=[training_site.write_folder(HAM[:3])])
    training_site.deliver_message("kim", HAM[0], flags="")
    training_site.deliver_message("kim", HAM[1], ".Archive")
    training_site.configure(scan_skip_users=[KIM])
    training_site.run_training(erase=[KIM])
    assert list_remaining_indices(training_site) == [2]


def test_with_no_scan_pattern_the_mailbox_in_the_accounts_home_is_read(training_site, monkeypatch):
    training_site.configure(scan_inbox=[], scan_junk=[])
    training_site.run_training(ham=[training_site.write_folder(HAM[:3])])
    home = training_site.root / "home/kim"
    make_maildir(home / "Maildir", {"cur/1:2,S": HAM[0]})
    make_maildir(home / "Maildir/.Junk", {"cur/1:2,S": HAM[1]})
    monkeypatch.setattr(pwd, "getpwnam", {"kim": SimpleNamespace(pw_dir=home)}.__getitem__)
    assert training_site.run_training(erase=[KIM]).failures == []
    assert list_remaining_indices(training_site) == [2]


@pytest.mark.parametrize("is_scanned", [True, False])
def test_a_nightly_run_does_not_import_mail_from_before_the_erasure(training_site, is_scanned):
    training_site.configure(scan_ham_days=0)
    if not is_scanned:
        training_site.configure(scan_inbox=[], ham=[training_site.create_maildir("kim")])
    training_site.deliver_message("kim", HAM[0])
    unread = training_site.deliver_message("kim", b"X-Spam-Status: No, verdict=ham\n" + HAM[1], flags="")
    training_site.run_nightly()
    training_site.run_training(erase=[KIM])
    unread.rename(f"{unread}S")
    training_site.run_nightly()
    assert list_remaining_indices(training_site) == []
    training_site.deliver_message("kim", HAM[2], days_ago=0)
    assert training_site.run_nightly().outcome_counts[Outcome.LEARNED] == 1


def test_an_unknown_address_fails_and_a_repeated_erasure_does_not(site):
    site.train("--ham", site.write_file(HAM[0]), "--user", KIM)
    assert "nothing is known of kin@" in site.train("--erase-user", "kin@example.org", status=1).stderr
    for erased_count in (1, 0):
        assert site.train("--erase-user", KIM).stdout.endswith(f"{erased_count} forgotten\n")


def test_a_shared_example_that_replaced_an_inferred_one_is_erased_with_its_source_mailbox(training_site):
    training_site.deliver_message("bob", HAM[0])
    training_site.run_nightly()
    home = make_maildir(training_site.root / "home/kim/Maildir", {"cur/1:2,S": HAM[0]})
    training_site.run_training(ham=[home])
    training_site.run_training(erase=[KIM])
    assert list_remaining_indices(training_site) == []
