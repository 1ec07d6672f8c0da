"""Reading local paths: Maildirs, directory trees, files, pipes and standard input."""

import io
import os
import pickle
import subprocess
import sys
import time

import pytest

from milter_nb.config import Settings
from milter_nb.errors import SourceError
from milter_nb.sources import Folder, Mail, NotMail, open_source, read_mail
from tests.support.mailboxes import build_minimal_message, call_as_user, make_maildir

FROM_LINE = b"From ann@example.org Mon Jan  1 00:00:00 2024\n"


def read_path(path, **options):
    return list(read_mail([str(path)], Settings(), **options))


def read_subjects(path, **options):
    return [mail.raw.split()[1].decode() for mail in read_path(path, **options)]


def open_single_folder(path) -> Folder:
    [folder] = open_source(str(path), Settings())
    return folder


def test_a_maildir_yields_only_its_own_undeleted_messages(tmp_path):
    names = ["cur/1:2,S", "cur/2,S=9:2,F", "new/3", "cur/4:2,ST", "tmp/5", "dovecot-uidlist", "cur/.6"]
    make_maildir(tmp_path, {name: build_minimal_message(name) for name in names})
    make_maildir(tmp_path / ".Archive", {"new/7": build_minimal_message(7)})
    assert read_subjects(tmp_path) == names[:3]
    assert read_subjects(tmp_path / "cur") == names[:2]
    assert [entry.unread for entry in sorted(open_single_folder(tmp_path).list_entries())] == [
        False,
        True,
        True,
    ]


def test_a_maildir_file_is_never_split(tmp_path):
    raw = build_minimal_message(1) + b"\n" + FROM_LINE + build_minimal_message(2)
    make_maildir(tmp_path, {"new/1": FROM_LINE + raw})
    assert read_path(tmp_path) == [Mail(f"{tmp_path}/new/1", raw, False)]


def test_renamed_files_are_found_again_and_deleted_ones_are_not(tmp_path):
    folder = open_single_folder(
        make_maildir(tmp_path, {f"new/{name}": build_minimal_message(name) for name in "abc"})
    )
    moved, deleted, trashed = pickle.loads(pickle.dumps(sorted(folder.list_entries())))
    os.utime(tmp_path / "new/a", (1000, 1000))
    (tmp_path / "new/b").unlink()
    (tmp_path / "new/c").rename(tmp_path / "cur/c:2,T")
    for old_name, new_name in [("new/a", "cur/a:2,"), ("cur/a:2,", "cur/a:2,S")]:
        (tmp_path / old_name).rename(tmp_path / new_name)
        assert list(folder.read_messages(moved)) == [
            Mail(str(tmp_path / new_name), build_minimal_message("a"), False)
        ]
    assert [*folder.read_messages(deleted), *folder.read_messages(trashed)] == []
    assert folder.get_stored_time(moved) == 1000
    assert folder.get_stored_time(deleted) > time.time() - 3600
    assert [entry.key for entry in folder.list_entries()] == [moved.key]


def test_an_entry_key_changes_with_the_file_content(tmp_path):
    (tmp_path / "1").write_bytes(build_minimal_message("a"))
    folder = open_single_folder(tmp_path)
    [entry] = folder.list_entries()
    assert open_single_folder(tmp_path).list_entries() == [entry]
    (tmp_path / "1").write_bytes(build_minimal_message("longer"))
    assert folder.list_entries()[0].key != entry.key
    (tmp_path / "1").unlink()
    assert list(folder.read_messages(entry)) == []


def test_every_mailbox_format_in_a_tree_is_read(tmp_path):
    root = tmp_path / "boîte aux lettres"
    make_maildir(root / "maildir", {"new/1": build_minimal_message("maildir")})
    (root / ".git").mkdir()
    (root / "loop").symlink_to(root)
    (root / "box").write_bytes(
        FROM_LINE + build_minimal_message("first") + b"\n" + FROM_LINE + build_minimal_message("second")
    )
    (root / os.fsdecode(b"caf\xe9.eml")).write_bytes(build_minimal_message("eml"))
    for name in [".mh_sequences", ",7", "box.msf", "dovecot-uidlist", ".git/HEAD", "maildir/stray"]:
        (root / name).write_bytes(build_minimal_message("housekeeping"))
    assert read_subjects(root) == ["first", "second", "eml", "maildir"]
    assert not any(mail.is_standalone for mail in read_path(root))


def test_non_regular_files_are_reported_and_do_not_block(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "link").symlink_to("absent")
    (tmp_path / "loop").symlink_to("loop")
    assert read_path(tmp_path) == [
        NotMail(str(tmp_path / name), "it is not a regular file") for name in ["fifo", "link", "loop"]
    ]


def test_special_use_folders_are_excluded(tmp_path):
    ham_names = ["", ".Archive", ".Sentinel", "Lists"]
    junk_names = [".Junk", ".INBOX.spam", ".Junk E-mail", ".&BCEEPwQwBDw-", "迷惑メール", "Junk", "Junk/Old"]
    excluded_names = [
        ".Trash",
        ".Trash.2020",
        ".Sent Items",
        "Drafts",
        ".Entw&APw-rfe",
        ".Prullenbak",
        ".INBOX.Lixeira",
        "Корзина",
        ".SİLİNMİŞ ÖĞELER",
    ]
    for name in ham_names + junk_names + excluded_names:
        make_maildir(tmp_path / "Maildir" / name, {"new/1": build_minimal_message(1)})
    for name in ["Inbox", "Junk", "Sent.mbox"]:
        (tmp_path / name).write_bytes(FROM_LINE + build_minimal_message(1))

    def read_sources(**options):
        return {mail.source for mail in read_path(tmp_path, **options)}

    def build_paths(maildirs, files):
        in_maildirs = {str(tmp_path / "Maildir" / name / "new/1") for name in maildirs}
        return in_maildirs | {str(tmp_path / name) for name in files}

    assert read_sources(ham=True) == build_paths(ham_names, ["Inbox"])
    assert read_sources() == build_paths(ham_names + junk_names, ["Inbox", "Junk", "Sent.mbox"])
    assert len(read_path(tmp_path / "Maildir/.Junk", ham=True)) == 1


@pytest.mark.parametrize("name", [".Unsure", ".INBOX.Unsure", "Unsure"])
def test_unsure_is_excluded_from_a_ham_tree_unless_named(tmp_path, name):
    make_maildir(tmp_path / "Maildir", {"new/1": build_minimal_message(1)})
    make_maildir(tmp_path / "Maildir" / name, {"new/2": build_minimal_message(2)})
    assert [mail.source for mail in read_path(tmp_path, ham=True)] == [str(tmp_path / "Maildir/new/1")]
    assert len(read_path(tmp_path / "Maildir" / name, ham=True)) == 1


def test_messages_on_standard_input_are_always_standalone(monkeypatch):
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO((FROM_LINE + build_minimal_message(1) + b"\n") * 2))
    )
    assert read_path("-") == [
        Mail("-:1", build_minimal_message(1), True),
        Mail("-:2", build_minimal_message(1), True),
    ]


def test_a_pipe_is_read_and_has_no_key():
    read_fd, write_fd = os.pipe()
    os.write(write_fd, build_minimal_message(1))
    os.close(write_fd)
    folder = open_single_folder(f"/dev/fd/{read_fd}")
    [entry] = folder.list_entries()
    assert list(folder.read_messages(entry)) == [Mail(f"/dev/fd/{read_fd}", build_minimal_message(1), True)]
    assert (entry.key, folder.forkable) == (None, False)
    os.close(read_fd)


def test_a_missing_path_is_an_error(tmp_path):
    with pytest.raises(SourceError, match=r"ab\\x1bsent: No such file or directory. Check the path"):
        read_path(tmp_path / "ab\x1bsent")


@pytest.mark.parametrize("unreadable_path", ["", "file", "box", "box/cur", "box/cur/1:2,S", "box/.Archive"])
def test_anything_unreadable_is_an_error(public_path, unreadable_path):
    make_maildir(public_path / "box", {"cur/1:2,S": build_minimal_message(1)})
    make_maildir(public_path / "box/.Archive")
    (public_path / "file").write_bytes(build_minimal_message(2))
    (public_path / unreadable_path).chmod(0)
    with pytest.raises(SourceError, match=f"{public_path / unreadable_path}: Permission denied. Run as"):
        call_as_user(65534, lambda: read_path(public_path))


def test_importing_loads_no_heavy_library():
    code = "import sys, milter_nb.sources.scan, milter_nb.sources.spool; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"ssl", "imapclient", "numpy", "zstandard"} & set(result.stdout.split())
