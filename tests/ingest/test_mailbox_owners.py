import pytest

from milter_nb.config import Settings
from milter_nb.ingest.mailbox_owners import MailboxOwners

KIM = "kim@example.org"


@pytest.mark.parametrize(
    ("identity", "user"),
    [
        ("/home/kim/Maildir", "kim"),
        ("/home/Kim/Maildir/.Archive/cur/1:2,S", "kim"),
        ("/home/kim/mail/saved", "kim"),
        ("/var/mail/kim", "kim"),
        ("/var/vmail/example.org/kim.lee", "kim.lee@example.org"),
        ("/srv/example.org/kim/Maildir", KIM),
        ("/srv/kim@example.org/box", KIM),
        ("imaps://kim%40example.org@mail.example.org/INBOX", KIM),
        ("/home/kim/corpus/ham", ""),
        ("/srv/old/spam.mbox", ""),
        ("-", ""),
    ],
)
def test_the_owner_is_derived_from_the_mailbox_path(identity, user):
    assert MailboxOwners(Settings()).find_user(identity) == user
