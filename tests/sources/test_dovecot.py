"""The shipped Sieve rules, hook and settings, in a real Dovecot."""

import os
import stat

import pytest

from milter_nb.config import Settings
from milter_nb.sources import Mail, read_mail
from milter_nb.sources.scan import find_user_folders
from milter_nb.sources.spool import read_corrections, remove_correction
from tests.support.dovecot import IS_24, SHIPPED_CONFIG, install_shipped_files, needs_dovecot, run_dovecot

pytestmark = needs_dovecot

FLAGGED = b"X-Spam-Flag: YES\nX-Spam-Status: Yes, verdict=spam\nSubject: flagged\n\nbuy\n"
UNSURE = b"X-Spam-Flag: NO\nX-Spam-Status: No, verdict=unsure model=fused\nSubject: doubt\n\nhmm\n"
HAM = b"X-Spam-Flag: NO\nX-Spam-Status: No, verdict=ham\nSubject: clean\n\nhello\n"


@pytest.fixture(scope="module")
def server():
    with run_dovecot() as server:
        yield server
        assert "Error" not in server.log


def drain_spool(server):
    corrections = list(read_corrections(server.build_settings()))
    for correction in corrections:
        remove_correction(correction)
    return corrections


def move_all_messages(client, source, destination):
    client.select_folder(source)
    client.move(client.search(), destination)


def test_only_flagged_mail_is_filed_and_delivery_spools_no_correction(server):
    server.deliver_messages("ann@example.org", FLAGGED, UNSURE, HAM)
    [junk] = server.read_messages("ann@example.org", "Junk")
    assert junk.endswith(FLAGGED)
    assert len(server.read_messages("ann@example.org")) == 2
    assert drain_spool(server) == []


def test_two_hundred_messages_moved_at_once_are_spooled_in_order(server):
    messages = [b"Subject: %d\r\n\r\nbody\r\n" % number for number in range(200)]
    with server.connect_imap("bob@example.org") as client:
        client.multiappend("Trash", messages)
        move_all_messages(client, "Trash", "Junk")
        move_all_messages(client, "Junk", "INBOX")
    assert {stat.S_IMODE(file.stat().st_mode) for file in server.spool.iterdir()} == {0o600}
    assert [correction[:3] for correction in drain_spool(server)] == [
        ("bob@example.org", is_spam, raw) for is_spam in (True, False) for raw in messages
    ]
    assert list(server.spool.iterdir()) == []


@pytest.mark.parametrize(
    "destination", ["Trash", "Prullenbak", "Корзина", "Archive", "Junk.Old", "INBOX.Kept"]
)
def test_a_move_from_junk_to_any_folder_but_the_inbox_spools_no_correction(server, destination):
    server.deliver_messages("cy@example.org", FLAGGED)
    with server.connect_imap("cy@example.org") as client:
        if not client.folder_exists(destination):
            client.create_folder(destination)
        move_all_messages(client, "Junk", destination)
        assert client.select_folder(destination)[b"EXISTS"] == 1
        move_all_messages(client, destination, "INBOX")
    assert drain_spool(server) == []


def test_an_imap_append_to_junk_or_the_inbox_is_flagged_as_appended(server):
    with server.connect_imap("flo@example.org") as client:
        for folder in "Junk", "Trash", "inbox":
            client.append(folder, HAM)
    assert [(correction.is_spam, correction.appended) for correction in drain_spool(server)] == [
        (True, True),
        (False, True),
    ]


def build_mailbox_config(name, attribute="Junk", auto="no"):
    value = rf'"\\{attribute}"' if IS_24 else rf"\{attribute}"
    return f'namespace inbox {{\nmailbox "{name}" {{\nspecial_use = {value}\nauto = {auto}\n}}\n}}\n'


PREFIXED_NAMESPACE = "namespace inbox {\nprefix = INBOX.\nseparator = .\n}\n"
RESTRICTED_EXTENSIONS = "" if IS_24 else "plugin {\nsieve_extensions = fileinto vacation\n}\n"


@pytest.mark.parametrize(
    ("extra", "settings", "junk"),
    [
        (build_mailbox_config("Spam", auto="subscribe"), {}, "Spam"),
        (build_mailbox_config("Courrier indésirable"), {}, "Courrier indésirable"),
        (build_mailbox_config("Junk"), {"junk_folder": "Спам"}, "Спам"),
        (PREFIXED_NAMESPACE, {}, "INBOX.Junk"),
        (PREFIXED_NAMESPACE + build_mailbox_config("Spam"), {}, "INBOX.Spam"),
        (PREFIXED_NAMESPACE, {"junk_folder": "INBOX.Bulk"}, "INBOX.Bulk"),
        (RESTRICTED_EXTENSIONS, {}, "Junk"),
    ],
    ids=["marked", "accented", "named", "prefix", "prefix, marked", "prefix, named", "few extensions"],
)
def test_junk_is_the_special_use_or_configured_folder(extra, settings, junk):
    with run_dovecot(extra=extra, **settings) as server:
        server.deliver_messages("ann@example.org", FLAGGED)
        with server.connect_imap("ann@example.org") as client:
            assert {name for *_, name in client.list_folders()} - {"INBOX", "Trash", "INBOX.Trash"} == {junk}
            assert client.select_folder(junk)[b"EXISTS"] == 1
            move_all_messages(client, junk, "INBOX")
            move_all_messages(client, "INBOX", junk)
        assert [correction.is_spam for correction in drain_spool(server)] == [False, True]
        assert "Error" not in server.log
        original_config = server.root.joinpath("milter-nb", SHIPPED_CONFIG).read_text()
        install_shipped_files(server, **settings)
        assert server.root.joinpath("milter-nb", SHIPPED_CONFIG).read_text() == original_config


SPECIAL_USE = (
    "sieve_extensions {\nspecial-use = yes\n}" if IS_24 else "plugin {\nsieve_extensions = +special-use\n}"
)


@pytest.mark.parametrize("site_config", ["", SPECIAL_USE], ids=["plain", "the site has special-use"])
def test_every_special_use_junk_folder_counts_and_a_move_between_them_spools_no_correction(site_config):
    with run_dovecot(
        extra=build_mailbox_config("Spam") + build_mailbox_config("Junk", auto="subscribe") + site_config
    ) as server:
        assert ("special-use" in (server.root / "milter-nb" / SHIPPED_CONFIG).read_text()) != bool(
            site_config
        )
        server.deliver_messages("ann@example.org", HAM)
        with server.connect_imap("ann@example.org") as client:
            client.create_folder("Spam")
            for move in ("INBOX", "Spam"), ("Spam", "Junk"), ("Junk", "Spam"), ("Spam", "INBOX"):
                move_all_messages(client, *move)
        assert [correction.is_spam for correction in drain_spool(server)] == [True, False]


OTHER_FILTER_23 = """
protocol imap {
  mail_plugins = $mail_plugins imap_sieve
}
plugin {
  sieve_before = file:ROOT/old/file.sieve
  sieve_plugins = sieve_imapsieve sieve_extprograms
  sieve_global_extensions = +vnd.dovecot.pipe +vnd.dovecot.environment
  sieve_pipe_bin_dir = ROOT/old
  imapsieve_mailbox1_name = Junk
  imapsieve_mailbox1_causes = COPY
  imapsieve_mailbox1_before = file:ROOT/old/spam.sieve
  imapsieve_mailbox2_name = *
  imapsieve_mailbox2_from = Junk
  imapsieve_mailbox2_causes = COPY
  imapsieve_mailbox2_before = file:ROOT/old/ham.sieve
}
"""
OTHER_FILTER_24 = """
sieve_pipe_bin_dir = ROOT/old
sieve_global_extensions {
  vnd.dovecot.environment = yes
}
sieve_script old-filing {
  type = before
  path = ROOT/old/file.sieve
}
mailbox Junk {
  sieve_script old-spam {
    type = before
    cause = copy
    path = ROOT/old/spam.sieve
  }
}
imapsieve_from Junk {
  sieve_script old-ham {
    type = before
    cause = copy
    path = ROOT/old/ham.sieve
  }
}
"""
OTHER_FILTER_FILES = {
    "old/learn": '#!/bin/sh\ncat > /dev/null; echo "$1" >> ROOT/mail/old.log\n',
    "old/file.sieve": 'require "fileinto"; if header :is "X-Spam" "Yes" { fileinto "Junk"; }',
    **{
        f"old/{label}.sieve": 'require ["copy", "vnd.dovecot.pipe", "vnd.dovecot.environment"];'
        f'pipe :copy "learn" "{label}";'
        for label in ("spam", "ham")
    },
}


@pytest.mark.parametrize("filing", [False, True])
def test_both_filters_learn_when_another_filter_has_sieve_rules(filing):
    extra = OTHER_FILTER_24 if IS_24 else OTHER_FILTER_23
    with run_dovecot(extra=extra, files=OTHER_FILTER_FILES, filing=filing, header_prefix="X-NB-") as server:
        server.deliver_messages("ann@example.org", b"X-Spam: Yes\n" + HAM)
        server.deliver_messages("bob@example.org", b"X-NB-Flag: YES\n" + HAM)
        assert len(server.read_messages("bob@example.org", "Junk")) == filing
        with server.connect_imap("ann@example.org") as client:
            move_all_messages(client, "Junk", "INBOX")
            move_all_messages(client, "INBOX", "Junk")
        assert [correction.is_spam for correction in drain_spool(server)] == [False, True]
        assert (server.root / "mail/old.log").read_text().split() == ["ham", "spam"]
        assert "Duplicate" not in server.log


def test_special_use_folders_are_excluded_from_ham_regardless_of_name(monkeypatch):
    with run_dovecot(
        extra=build_mailbox_config("Wegdamit", "Trash") + build_mailbox_config("Œuvres nulles")
    ) as server:
        with server.connect_imap("ann@example.org") as client:
            for folder in "Wegdamit", "Œuvres nulles", "Œuvres nulles.2020", "Œuvres":
                client.create_folder(folder)
                client.append(folder, f"Subject: a\n\n{folder}".encode())
        monkeypatch.setenv("CONFIG_FILE", str(server.config))
        ham_messages = read_mail([f"{server.root}/mail"], Settings(), ham=True)
        assert [mail.raw.split(b"\n")[-1].decode() for mail in ham_messages] == ["Œuvres"]
        scanned = find_user_folders(Settings(scan_inbox=(f"{server.root}/mail/*/{{user}}/Maildir/.*",)))
        assert [os.path.basename(user_folder.folder.identity) for user_folder in scanned] == [".&AVI-uvres"]


def test_the_scan_finds_what_dovecot_stored(server):
    server.deliver_messages("di@example.com", FLAGGED, HAM)
    scanned_messages = {
        (is_junk, mail.raw.splitlines()[-1])
        for user, is_junk, folder in find_user_folders(server.build_settings())
        if user == "di@example.com"
        for entry in folder.list_entries()
        for mail in folder.read_messages(entry)
    }
    assert scanned_messages == {(True, b"buy"), (False, b"hello")}


def test_a_move_succeeds_when_the_spool_is_missing():
    with run_dovecot() as server:
        server.spool.rmdir()
        server.deliver_messages("ann@example.org", HAM)
        with server.connect_imap("ann@example.org") as client:
            move_all_messages(client, "INBOX", "Junk")
        assert len(server.read_messages("ann@example.org", "Junk")) == 1


def test_the_unsure_rule_and_compressed_storage():
    compress = "mail_plugins = zlib\nplugin {\nzlib_save = zstd\n}"
    if IS_24:
        compress = "mail_plugins {\nmail_compress = yes\n}\nmail_compress_write_method = zstd"
    with run_dovecot(unsure=True, extra=compress) as server:
        server.deliver_messages("ann@example.org", FLAGGED, UNSURE, HAM)
        for folder, message in [("Junk", FLAGGED), ("Unsure", UNSURE), ("INBOX", HAM)]:
            [stored] = server.read_messages("ann@example.org", folder)
            assert stored.startswith(b"\x28\xb5\x2f\xfd")
            [mail] = read_mail([str(server.get_maildir("ann@example.org", folder))], server.build_settings())
            assert isinstance(mail, Mail)
            assert mail.raw.endswith(message)
