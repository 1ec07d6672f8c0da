"""Expanding scan patterns, and confining reads to each user's Maildir."""

import os

import pytest

from milter_nb.config import Settings
from milter_nb.errors import SourceError
from milter_nb.sources import NotMail
from milter_nb.sources.scan import find_all_folders, find_sent_folders, find_user_folders
from tests.support.mailboxes import build_minimal_message, call_as_user, make_maildir, needs_root


def scan_folders(root, inbox="{user}/Maildir", **overrides):
    patterns = {"scan_inbox": (f"{root}/{inbox}",), "scan_junk": (f"{root}/{inbox}/.Junk",)}
    return list(find_user_folders(Settings(**patterns, **overrides)))


@pytest.fixture
def other_maildir(tmp_path):
    return make_maildir(tmp_path / "elsewhere/Maildir", {"cur/1:2,S": build_minimal_message("secret")})


@pytest.fixture
def own_maildir(tmp_path):
    return make_maildir(tmp_path / "home/eve/Maildir", {"cur/1:2,S": build_minimal_message("own")})


def test_users_are_found_and_skipped(tmp_path):
    for name in ["a.org/ann/Maildir/.Junk", "a.org/ann/Maildir", "b.org/ann/Maildir", "b.org/Bob/Maildir"]:
        make_maildir(tmp_path / name)
    (tmp_path / "a.org/no-mail").mkdir()
    (tmp_path / "a.org/stray").write_text("")
    results = scan_folders(
        tmp_path, "{domain}/{user}/Maildir", scan_skip_users=("bob+x",), owner_domain="b.org"
    )
    assert [user_folder[:2] for user_folder in results] == [
        ("ann@a.org", False),
        ("ann@b.org", False),
        ("ann@a.org", True),
    ]


def test_non_ham_subfolders_are_excluded_but_users_with_such_names_are_not(tmp_path):
    for name in ["Archive", "Junk", "Lixeira", "Sent", "Quarantine", "Outgoing", "Dross.Old"]:
        make_maildir(tmp_path / f"spam/.{name}")
    home = f"{tmp_path}/{{user}}"
    settings = Settings(
        scan_inbox=(home, f"{home}/.*"),
        scan_junk=(f"{home}/.Quarantine",),
        scan_sent=(f"{home}/.Outgoing",),
        junk_folder="Dross",
    )
    make_maildir(tmp_path / "spam")
    results = [
        (os.path.basename(user_folder.folder.identity), user_folder.is_junk)
        for user_folder in find_user_folders(settings)
    ]
    assert results == [("spam", False), (".Archive", False), (".Quarantine", True)]


def test_an_inbox_wildcard_excludes_unsure(tmp_path):
    for name in ["ann/.Archive", "ann/.Unsure"]:
        make_maildir(tmp_path / name)
    settings = Settings(scan_inbox=(f"{tmp_path}/{{user}}/.*",))
    assert [os.path.basename(user_folder.folder.identity) for user_folder in find_user_folders(settings)] == [
        ".Archive"
    ]


def test_the_sent_search_and_the_full_search_find_their_folders(tmp_path):
    for name in ["ann", "ann/.Junk", "ann/.Sent", "ann/.Trash", "bob"]:
        make_maildir(tmp_path / name)
    inbox = f"{tmp_path}/{{user}}"
    settings = Settings(scan_inbox=(inbox,), scan_junk=(f"{inbox}/.Junk",), scan_sent=(f"{inbox}/.Sent",))

    def get_relative_paths(results):
        return [os.path.relpath(user_folder.folder.identity, tmp_path) for user_folder in results]

    assert get_relative_paths(find_sent_folders(settings)) == ["ann/.Sent"]
    assert get_relative_paths(find_all_folders(settings)) == [
        "ann",
        "bob",
        "ann/.Junk",
        "ann/.Sent",
        "ann/.Trash",
    ]


@pytest.mark.parametrize(
    ("pattern", "path", "user"),
    [
        ("{user}", "ann@a.org", "ann@a.org"),
        ("{user}@{domain}/mail", "ann@a.org/mail", "ann@a.org"),
        ("*/box-{user}", "7/box-ann", "ann"),
        ("{domain}/{user}@{domain}/", "a.org/ann@a.org", "ann@a.org"),
    ],
)
def test_each_pattern_form_extracts_the_user(tmp_path, pattern, path, user):
    make_maildir(tmp_path / path)
    assert [result.user for result in scan_folders(tmp_path, pattern)] == [user]


@pytest.mark.parametrize(
    ("pattern", "expected_error"),
    [
        ("{name}/{user}", "is wrong"),
        ("Maildir", "is wrong"),
        ("absent/{user}", "No such file"),
        ("{user}/Maildir", "no Maildir matches"),
    ],
)
def test_an_invalid_or_unmatched_pattern_is_reported(tmp_path, pattern, expected_error):
    assert expected_error in str(scan_folders(tmp_path, pattern)[0])


def test_one_unreadable_mailbox_does_not_stop_the_rest(public_path):
    make_maildir(public_path / "ann/Maildir").chmod(0)
    make_maildir(public_path / "bob/Maildir")
    error, result, *_ = call_as_user(65534, lambda: scan_folders(public_path))
    assert "ann/Maildir: Permission denied" in str(error)
    assert result.user == "bob"


def test_a_symlink_in_the_literal_prefix_is_followed(tmp_path, own_maildir):
    (tmp_path / "link").symlink_to("home")
    assert [result.user for result in scan_folders(tmp_path / "link")] == ["eve"]


def test_a_linked_folder_is_reported_and_linked_files_are_not_listed(tmp_path, own_maildir, other_maildir):
    (own_maildir / ".Junk").symlink_to(other_maildir)
    (own_maildir / "cur/2:2,S").symlink_to(other_maildir / "cur/1:2,S")
    os.mkfifo(own_maildir / "cur/3:2,S")
    inbox, junk = scan_folders(tmp_path / "home")
    assert [entry.name for entry in inbox.folder.list_entries()] == ["cur/1:2,S"]
    assert ".Junk is a symbolic link" in str(junk)


@pytest.mark.parametrize("swapped_path", ["", "Maildir", "Maildir/cur", "Maildir/cur/1:2,S"])
def test_a_link_swapped_in_after_the_listing_is_not_followed(
    tmp_path, own_maildir, other_maildir, swapped_path
):
    [(_, _, folder)] = scan_folders(tmp_path / "home")
    [entry] = folder.list_entries()
    (own_maildir.parent / swapped_path).rename(tmp_path / "aside")
    (own_maildir.parent / swapped_path).symlink_to(other_maildir.parent / swapped_path)
    with pytest.raises(SourceError, match="symbolic link"):
        list(folder.read_messages(entry))


def test_a_fifo_swapped_in_does_not_block(tmp_path, own_maildir):
    [(_, _, folder)] = scan_folders(tmp_path / "home")
    [entry] = folder.list_entries()
    (own_maildir / entry.name).unlink()
    os.mkfifo(own_maildir / entry.name)
    assert [result.reason for result in folder.read_messages(entry)] == ["it is not a regular file"]


@needs_root
def test_a_hard_link_to_another_users_file_is_not_read(tmp_path, own_maildir, other_maildir):
    os.chown(other_maildir / "cur/1:2,S", 65534, -1)
    os.link(other_maildir / "cur/1:2,S", own_maildir / "cur/2:2,S")
    [(_, _, folder)] = scan_folders(tmp_path / "home")
    own, linked = (
        result for entry in sorted(folder.list_entries()) for result in folder.read_messages(entry)
    )
    assert own.raw == build_minimal_message("own")
    assert isinstance(linked, NotMail)


def test_no_descriptor_stays_open(tmp_path):
    for number in range(20):
        make_maildir(tmp_path / f"user{number}/Maildir", {"new/1": build_minimal_message(number)})
    descriptor_count = len(os.listdir("/proc/self/fd"))
    folders = [result.folder for result in scan_folders(tmp_path)]
    assert (
        len(
            [
                mail
                for folder in folders
                for entry in folder.list_entries()
                for mail in folder.read_messages(entry)
            ]
        )
        == 20
    )
    assert len(os.listdir("/proc/self/fd")) <= descriptor_count
