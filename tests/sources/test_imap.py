"""Reading folders from a real Dovecot over IMAP."""

import socket
import subprocess

import pytest
from imapclient import DELETED, SEEN, IMAPClient

from milter_nb.config import Settings
from milter_nb.errors import SourceError
from milter_nb.sources import imap, open_source, read_mail
from tests.support.dovecot import MDBOX, PASSWORD, needs_dovecot, run_dovecot
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def server():
    with run_dovecot(extra=MDBOX) as server:
        yield server


def build_url(server, user="ann@example.org", folder="INBOX"):
    return f"imaps://{user}@127.0.0.1:{server.imaps_port}/{folder}"


def build_messages(message_count):
    return [b"Subject: %d\r\n\r\nbody\r\n" % number for number in range(message_count)]


@needs_dovecot
def test_reading_changes_no_flags_and_skips_deleted_messages(server):
    unread, read, deleted = build_messages(3)
    with server.connect_imap("ann@example.org") as client:
        client.create_folder("Boîte à lettres")
        for message, flags in [(unread, []), (read, [SEEN]), (deleted, [DELETED])]:
            client.append("Boîte à lettres", message, flags)
    for name in ["Boîte à lettres", "Bo%C3%AEte%20%C3%A0%20lettres"]:
        [folder] = open_source(build_url(server, folder=name), server.build_settings())
        actual = [
            (entry.unread, mail.raw)
            for entry in folder.list_entries()
            for mail in folder.read_messages(entry)
        ]
        assert actual == [(True, unread), (False, read)]
        assert not folder.forkable


@needs_dovecot
def test_only_the_planned_uids_are_fetched_and_in_batches(server, monkeypatch):
    messages = build_messages(260)
    with server.connect_imap("bob@example.org") as client:
        client.multiappend("INBOX", messages)
    batches = []
    original_fetch = IMAPClient.fetch
    monkeypatch.setattr(
        IMAPClient,
        "fetch",
        lambda client, uids, items: batches.append(uids) or original_fetch(client, uids, items),
    )
    [folder] = open_source(build_url(server, "bob@example.org"), server.build_settings())
    selected_entries = sorted(folder.list_entries())[::2]
    folder.plan_reads(selected_entries)
    assert [mail.raw for entry in selected_entries for mail in folder.read_messages(entry)] == messages[::2]
    assert batches == [list(range(1, 200, 2)), list(range(201, 260, 2))]


@needs_dovecot
def test_a_folder_is_listed_in_several_searches(server, monkeypatch):
    monkeypatch.setattr("milter_nb.sources.imap._MESSAGES_PER_SEARCH", 3)
    with server.connect_imap("eve@example.org") as client:
        client.multiappend("Trash", build_messages(11))
        client.select_folder("Trash")
        client.delete_messages([2, 3])
        client.expunge()
        client.add_flags([1, 11], [SEEN])
    [folder] = open_source(build_url(server, "eve@example.org", "Trash"), server.build_settings())
    listed = {int(entry.name): entry.unread for entry in folder.list_entries()}
    assert listed == {uid: uid not in (1, 11) for uid in [1, *range(4, 12)]}


@needs_dovecot
def test_more_folders_than_dovecot_allows_connections(server):
    messages = build_messages(12)
    with server.connect_imap("flo@example.org") as client:
        for index, message in enumerate(messages):
            client.create_folder(f"f{index}")
            client.append(f"f{index}", message)
    urls = [build_url(server, "flo@example.org", f"f{index}") for index in range(12)]
    folders = [folder for folder_url in urls for folder in open_source(folder_url, server.build_settings())]
    listed = [(folder, entry) for folder in folders for entry in folder.list_entries()]
    subprocess.run(
        ["doveadm", "-c", server.config, "kick", "flo@example.org"], check=True, capture_output=True
    )
    who = ["doveadm", "-c", server.config, "who", "flo@example.org"]
    wait_until(lambda: b"flo@" not in subprocess.run(who, check=True, capture_output=True).stdout)
    assert [mail.raw for folder, entry in listed for mail in folder.read_messages(entry)] == messages


@needs_dovecot
def test_the_connection_limit_is_not_reported_as_a_password_error():
    with (
        run_dovecot(extra="mail_max_userip_connections = 1") as server,
        server.connect_imap("ann@example.org"),
        pytest.raises(SourceError, match="other connections"),
    ):
        list(read_mail([build_url(server)], server.build_settings()))


@needs_dovecot
def test_starttls_long_messages_and_expunged_mail(server):
    long_message = b"Subject: long\r\n\r\n" + b"line\r\n" * 100_000
    folder_url = f"imap://cy%40example.org@127.0.0.1:{server.imap_port}"
    with server.connect_imap("cy@example.org") as client:
        client.multiappend("INBOX", [long_message, *build_messages(1)])
        [folder] = open_source(folder_url, server.build_settings())
        first_entry, second_entry = sorted(folder.list_entries())
        client.select_folder("INBOX")
        received_at = client.fetch([1], ["INTERNALDATE"])[1][b"INTERNALDATE"]
        client.delete_messages([2])
        client.expunge()
    assert folder.identity == f"{folder_url}/INBOX"
    assert folder.get_stored_time(first_entry) == received_at.timestamp()
    assert [mail.raw for mail in folder.read_messages(first_entry)] == [long_message]
    assert folder.list_entries() == [first_entry]
    assert list(folder.read_messages(second_entry)) == []


@needs_dovecot
def test_a_recreated_folder_gives_new_keys(server):
    keys = []
    with server.connect_imap("di@example.org") as client:
        for _ in range(2):
            client.create_folder("Kept")
            client.multiappend("Kept", build_messages(1))
            [folder] = open_source(build_url(server, "di@example.org", "Kept"), server.build_settings())
            keys += [entry.key for entry in folder.list_entries()]
            imap._session.close()  # Dovecot would keep the deleted mdbox index cached for this session.
            client.delete_folder("Kept")
    assert len(set(keys)) == 2


@needs_dovecot
def test_each_error_names_its_remedy(server, tmp_path):
    (tmp_path / "wrong").write_text("pässword\n", encoding="utf-8")
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        for folder_url, overrides, expected_remedy in [
            (build_url(server), {"imap_ca_file": None}, "imap_ca_file"),
            (build_url(server).replace("127.0.0.1", "localhost"), {}, "host name on the certificate"),
            (build_url(server), {"imap_ca_file": f"{tmp_path}/wrong"}, "PEM file"),
            (build_url(server), {"imap_password_file": f"{tmp_path}/wrong"}, "Check the user name"),
            (build_url(server), {"imap_password_file": None}, "needs a password"),
            (build_url(server, folder="Absent"), {}, "folder's name"),
            (f"imaps://ann@127.0.0.1:{server.imap_port}/INBOX", {}, "needs TLS"),
            (f"imaps://ann@127.0.0.1:{unlistening_socket.getsockname()[1]}/INBOX", {}, "host and port"),
        ]:
            with pytest.raises(SourceError, match=expected_remedy):
                list(read_mail([folder_url], server.build_settings(**overrides)))


@needs_dovecot
def test_no_password_is_sent_without_starttls():
    with run_dovecot(extra="ssl = no") as server, pytest.raises(SourceError, match="STARTTLS"):
        list(read_mail([f"imap://ann@127.0.0.1:{server.imap_port}/INBOX"], server.build_settings()))


@pytest.mark.parametrize("user", [f"ann:{PASSWORD}@", f"ann@example.org:{PASSWORD}@", f"a:/{PASSWORD}@", ""])
def test_a_password_in_the_url_is_refused_and_not_shown(user):
    with pytest.raises(SourceError, match="no password in it") as raised:
        list(open_source(f"imaps://{user}127.0.0.1/INBOX", Settings()))
    assert PASSWORD not in str(raised.value)
