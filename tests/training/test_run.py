"""`milter-nb-train`, run as a command."""

import os
import pty
import subprocess
import sys

import pytest

from milter_nb.dataset.parsing import parse_mail
from milter_nb.errors import SourceError
from milter_nb.ingest import parallel_reader
from milter_nb.message.reader import GTUBE
from milter_nb.samples import generate_sample_mail
from milter_nb.sources.maildir import ConfinedMaildir

SPAM, HAM = generate_sample_mail(True, 6), generate_sample_mail(False, 6)
SPAM_HEADERS = b"X-Spam-Flag: YES\nX-Spam-Status: Yes, verdict=spam\n"
HAM_HEADERS = b"X-Spam-Flag: NO\nX-Spam-Status: No, verdict=ham\n"


def format_summary(learned=0, relabeled=0, known=0, skipped=0):
    return f"{learned} learned, {relabeled} relabelled, {known} already known, {skipped} skipped\n"


def get_class_counts(site):
    status = site.get_status()
    return status["spam"], status["ham"]


def write_message(maildir, name, raw, days_ago=0):
    for subdirectory in ("cur", "new", "tmp"):
        (maildir / subdirectory).mkdir(parents=True, exist_ok=True)
    path = maildir / name
    path.write_bytes(raw)
    os.utime(path, (path.stat().st_mtime - days_ago * 86_400,) * 2)
    return path


def test_the_only_output_is_one_summary_line(site):
    spam, ham = site.write_folder(SPAM), site.write_folder(HAM)
    first = site.train("--spam", spam, "--ham", ham)
    assert (first.stdout, first.stderr) == (format_summary(learned=12), "")
    model_status = (site.db / "table.mdb").stat()
    assert site.train("--spam", spam, "--ham", ham).stdout == format_summary(known=12)
    assert (site.db / "table.mdb").stat().st_ino == model_status.st_ino
    assert site.train("--ham", "-", stdin=SPAM[0]).stdout == format_summary(relabeled=1)
    assert site.train("--forget", ham).stdout.endswith(", 6 forgotten\n")
    assert get_class_counts(site) == (5, 1)
    assert site.train("--ham", ham).stdout == format_summary(learned=6)


def test_a_progress_bar_is_shown_on_a_terminal(site):
    terminal_master, terminal_slave = pty.openpty()
    command = site.build_command("milter-nb-train", "--spam", site.write_folder(SPAM))
    subprocess.run(command, stderr=terminal_slave, check=True, env=os.environ | {"TERM": "xterm"})
    assert b"100%" in os.read(terminal_master, 1 << 16)


def test_the_model_choice_persists(trained):
    trained.train("--model", "multinomial")
    trained.train("--spam", trained.write_folder(generate_sample_mail(True, 1, seed=3)))
    assert trained.get_status().items() >= {"model": "multinomial", "spam": 201}.items()


def test_a_missing_path_stops_the_run(site):
    result = site.train("--spam", site.write_folder(SPAM), "--ham", site.root / "nowhere", status=1)
    assert "nowhere" in result.stderr
    assert (result.stdout, get_class_counts(site)) == ("", (0, 0))


def test_non_mail_files_are_skipped_with_a_warning(site):
    result = site.train(
        "--spam", site.write_folder([b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"\n" + GTUBE, SPAM[0]])
    )
    assert result.stdout == format_summary(learned=1, skipped=2)
    assert ("00000.eml" in result.stderr, "00001.eml" in result.stderr) == (True, True)


def test_a_message_under_both_labels_is_learned_as_neither(site):
    arguments = "--spam", site.write_folder(SPAM), "--ham", site.write_folder([*HAM, SPAM[0]])
    for expected in (format_summary(learned=11, skipped=2), format_summary(known=11, skipped=2)):
        result = site.train(*arguments)
        assert (result.stdout, get_class_counts(site)) == (expected, (5, 6))
        assert "both spam and ham" in result.stderr


def test_unread_mail_with_our_verdict_is_not_learned_until_confirmed(site):
    inbox, junk = site.root / "Maildir", site.root / "Maildir/.Junk"
    unread = write_message(junk, "new/1", SPAM_HEADERS + SPAM[0])
    write_message(junk, "new/2", HAM_HEADERS + SPAM[1])  # Moved here by the user.
    single_path = write_message(inbox, "cur/3:2,", HAM_HEADERS + HAM[0])
    write_message(inbox, "cur/4:2,S", HAM_HEADERS + HAM[1])
    arguments = "--spam", junk, "--ham", inbox
    assert site.train(*arguments).stdout == format_summary(learned=2, skipped=2)
    unread.rename(junk / "cur/1:2,S")
    assert site.train(*arguments).stdout == format_summary(learned=1, known=2, skipped=1)
    assert site.train("--ham", single_path).stdout == format_summary(learned=1)
    (junk / "cur/1:2,S").rename(inbox / "cur/9:2,S")
    assert site.train(*arguments).stdout == format_summary(relabeled=1, known=2, skipped=1)


def test_evicted_mail_is_not_imported_again(site):
    site.configure(max_lessons=4)
    site.train("--spam", site.write_folder(SPAM), "--ham", site.write_folder(HAM))
    assert site.train(
        "--spam", site.write_folder(SPAM), "--ham", site.write_folder(HAM)
    ).stdout == format_summary(known=12)
    assert get_class_counts(site) == (2, 2)


def test_a_large_folder_is_read_by_several_processes(site):
    count = parallel_reader._MIN_ENTRIES_TO_FORK + 1
    assert site.train(
        "--spam", site.write_folder(generate_sample_mail(True, count))
    ).stdout == format_summary(learned=count)


def test_sources_fall_back_on_the_configuration(site):
    site.configure(spam=[site.write_folder(SPAM)], ham=site.write_folder(HAM))
    assert site.train().stdout == format_summary(learned=12)
    site.train("--ham", site.write_file(SPAM[0]), "--forget", site.write_file(SPAM[1]))
    assert (site.train().stdout, get_class_counts(site)) == (format_summary(known=11, skipped=1), (4, 7))


@pytest.fixture
def scanned_site(site):
    """Ann has one spam and one old, read ham."""
    pattern = f"{site.root}/users/{{domain}}/{{user}}"
    site.configure(scan_inbox=[pattern], scan_junk=[pattern + "/.Junk"], min_lessons=1)
    site.inbox = site.root / "users/example.org/ann"
    site.ham = write_message(site.inbox, "cur/1:2,S", HAM[0], days_ago=4)
    site.spam = write_message(site.inbox / ".Junk", "new/2", SPAM[0])
    return site


def test_the_scan_imports_only_ham_that_is_read_and_old_enough(scanned_site):
    write_message(scanned_site.inbox, "cur/3:2,", HAM[1], days_ago=4)
    write_message(scanned_site.inbox, "cur/4:2,S", HAM[2], days_ago=2)
    assert scanned_site.train().stdout == format_summary(learned=2, skipped=2)
    assert scanned_site.get_status()["users"] == 1


def test_the_scan_does_not_open_a_file_twice(scanned_site):
    scanned_site.train()
    scanned_site.spam.write_bytes(SPAM[1])
    assert scanned_site.train().stdout == format_summary(known=2)


def test_the_scan_skips_excluded_users(scanned_site):
    scanned_site.configure(scan_skip_users=["Ann@example.org"])
    assert scanned_site.train().stdout == format_summary()


@pytest.mark.parametrize("user", [(), ("--user", "ANN+x@example.org")])
@pytest.mark.parametrize("scan_first", [True, False])
def test_the_scan_overrides_neither_a_correction_nor_a_forget(scanned_site, user, scan_first):
    if scan_first:
        scanned_site.train()
    scanned_site.train("--spam", scanned_site.ham, "--forget", scanned_site.spam, *user)
    assert scanned_site.train().stdout == format_summary(known=1, skipped=1)
    assert get_class_counts(scanned_site) == (1, 0)


def test_the_scan_does_not_reverse_an_evicted_correction(scanned_site):
    scanned_site.configure(max_lessons=2, scan_inbox=[])
    newer = [b"Date: 1 Jan 2026 10:00 +0000\n\nnote %d" % number for number in range(2)]
    for path in (scanned_site.spam, *map(scanned_site.write_file, newer)):
        scanned_site.train("--ham", path, "--user", "ann@example.org")
    assert (scanned_site.train().stdout, get_class_counts(scanned_site)) == (format_summary(known=1), (0, 2))


def test_erasing_a_user_leaves_no_trace_and_the_scan_respects_it(scanned_site):
    def find_stored_messages():
        stored = b"".join(path.read_bytes() for path in scanned_site.db.rglob("*") if path.is_file())
        return [
            raw
            for raw in (SPAM[0], HAM[0], SPAM[1], SPAM[2])
            if parse_mail(raw).compressed_excerpt[20:60] in stored
        ]

    scanned_site.train()
    scanned_site.train("--spam", scanned_site.write_file(SPAM[1]), "--user", "ann@example.org")
    scanned_site.train("--spam", scanned_site.write_file(SPAM[2]))
    assert len(find_stored_messages()) == 4
    scanned_site.train("--forget", scanned_site.write_file(SPAM[1]))  # Its text is now in a free page.
    assert scanned_site.train("--erase-user", "ann@example.org").stdout.endswith("2 forgotten\n")
    assert find_stored_messages() == [SPAM[2]]
    assert scanned_site.train().stdout == format_summary(skipped=2)


def test_another_database_does_not_consume_the_spool(site):
    spool = site.root / "spool"
    spool.mkdir()
    site.configure(spool_trusted_users=[str(os.getuid())])
    (spool / "ready.1.a").write_bytes(b"milter-nb spam ann@example.org\n" + SPAM[0])
    assert site.train("--db", site.root / "trial").stdout == format_summary()
    assert site.train().stdout == format_summary(learned=1)
    assert [*spool.iterdir()] == []


def test_small_mailboxes_are_read_in_parallel_and_one_failure_stops_no_other(training_site, monkeypatch):
    monkeypatch.setattr(parallel_reader, "_MIN_ENTRIES_TO_FORK", 20)
    monkeypatch.setattr(parallel_reader, "_PACKET_BYTES", 1000)
    monkeypatch.setattr(parallel_reader, "count_usable_cores", lambda: 3)
    for number, raw in enumerate(generate_sample_mail(False, 30)):
        training_site.deliver_message(f"user{number // 3}", raw)
    real_read = ConfinedMaildir.read_messages

    def record_read(folder, entry):
        (training_site.root / f"pid-{os.getpid()}").touch()
        if folder.identity.endswith("user4"):
            raise SourceError("unreadable")
        return real_read(folder, entry)

    monkeypatch.setattr(ConfinedMaildir, "read_messages", record_read)
    assert [*map(str, training_site.run_nightly().failures)] == ["unreadable"]
    assert (len(training_site.list_labels()), len([*training_site.root.glob("pid-*")])) == (27, 3)


def test_a_run_that_changes_no_example_does_not_import_numba(scanned_site):
    scanned_site.train()
    scanned_site.configure(allow=["example.net"])
    command = [sys.executable, "-X", "importtime", *scanned_site.build_command("milter-nb-train")]
    imported = subprocess.run(command, capture_output=True, check=True).stderr
    assert (b"lmdb" in imported, b"numba" in imported) == (True, False)
