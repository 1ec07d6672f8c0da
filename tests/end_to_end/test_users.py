"""What users do in their mailboxes reaches the lessons, and their own verdicts."""

import re

import pytest

from milter_nb.samples import generate_sample_mail
from milter_nb.store.examples import open_store
from milter_nb.store.keys import compute_owner_id
from milter_nb.store.records import LabelPriority
from tests.support.dovecot import MAIL_USER, needs_dovecot
from tests.support.host import create_user
from tests.support.postfix import needs_postfix
from tests.support.waiting import wait_until

pytestmark = [needs_postfix, needs_dovecot]

[HAM] = generate_sample_mail(False, 1, seed=1)
JUNKER, KEEPER = "junker@example.org", "keeper@example.org"
CLIENT = "192.0.2.7"


def build_newsletter(number):
    raw = re.sub(rb"(?m)^From: .*", b"From: Weekly <news@example.com>", HAM)
    return raw.replace(b"Subject: ", b"Subject: %d " % number)


def move_messages(host, user, source, destination):
    with host.dovecot.connect_imap(user) as client:
        client.select_folder(source)
        client.move(client.search(), destination)


def count_examples(host):
    status = host.site.get_status()
    return status["spam"], status["ham"]


@pytest.fixture(scope="module")
def host(new_host, dovecot, tmp_path_factory):
    owner_map = tmp_path_factory.mktemp("map") / "owners"
    owner_map.write_text(f"alias@example.org {JUNKER}\n")
    with new_host(
        owner_map=owner_map,
        spool=dovecot.spool,
        spool_trusted_users=[MAIL_USER],
        imap_password_file=dovecot.root / "password",
        imap_ca_file=dovecot.root / "cert.pem",
    ) as host:
        yield host


@pytest.fixture(scope="module")
def junked(host):
    """A host on which one user has moved three newsletters to Junk, and another has kept them."""
    for number in range(3):
        host.postfix.send_message(build_newsletter(number), [JUNKER, KEEPER], addr=CLIENT)
    assert {each.folder for each in host.wait_for_mail(JUNKER, 3)} == {"INBOX"}
    move_messages(host, JUNKER, "INBOX", "Junk")
    assert host.site.train("--corrections").stdout.startswith("3 learned")
    host.site.train(
        "--user", KEEPER, "--ham", host.site.write_folder(each.raw for each in host.wait_for_mail(KEEPER, 3))
    )
    return host


@pytest.mark.parametrize(
    ("number", "recipients", "folder"),
    [
        (10, [JUNKER], "Junk"),
        (11, ["JUNKER@Example.ORG"], "Junk"),
        (12, ["junker+news@example.org"], "Junk"),
        (13, ["alias@example.org"], "Junk"),
        (14, [KEEPER], "INBOX"),
        (15, ["stranger@example.org"], "INBOX"),
        (16, [JUNKER, KEEPER], "INBOX"),
        (17, [KEEPER, JUNKER], "INBOX"),
    ],
)
def test_a_per_user_rule_applies_to_its_one_recipient(junked, number, recipients, folder):
    user = recipients[0].lower().replace("+news", "")
    junked.postfix.send_message(build_newsletter(number), recipients, addr=CLIENT)
    subject = b"Subject: %d " % number
    [delivered] = wait_until(lambda: [each for each in junked.wait_for_mail(user) if subject in each.raw], 30)
    assert delivered.folder == folder, delivered.get_values("X-Spam-.*")
    assert len(recipients) == 1 or "personal" not in delivered["X-Spam-Status"]


def test_moves_out_of_junk_and_back_teach_and_relabel(host):
    user, (spam, ham) = create_user(), count_examples(host)
    host.postfix.send_message(generate_sample_mail(True, 1, seed=3)[0], user)
    assert host.wait_for_mail(user)[0].folder == "Junk"
    for source, destination, expected in (
        ("Junk", "INBOX", (spam, ham + 1)),
        ("INBOX", "Junk", (spam + 1, ham)),
    ):
        move_messages(host, user, source, destination)
        host.site.train("--corrections")
        assert count_examples(host) == expected
    assert list(host.dovecot.spool.iterdir()) == []


def move_by_append(host, user, source, destination):
    """As Outlook and mbsync do."""
    with host.dovecot.connect_imap(user) as client:
        client.select_folder(source)
        for uid, fetched in client.fetch(client.search(), ["BODY.PEEK[]"]).items():
            client.append(destination, fetched[b"BODY[]"])
            client.delete_messages([uid])
        client.expunge()


def train_and_list_labels(host, user):
    """The label of each of the user's lessons, and whether it counts as a correction."""
    host.site.train("--corrections")
    with open_store(host.site.db) as stored, stored.begin_transaction():
        owned = [lesson for key, lesson in stored.list_examples() if key.endswith(compute_owner_id(user))]
    return [
        ("spam" if lesson.is_spam else "ham", lesson.priority == LabelPriority.EXPLICIT) for lesson in owned
    ]


def test_moves_by_append_teach_both_ways_and_the_latest_move_wins(host):
    flagged, missed, undone = create_user(), create_user(), create_user()
    mail = *generate_sample_mail(True, 1, seed=7), *generate_sample_mail(False, 2, seed=7)
    for user, raw in zip((flagged, missed, undone), mail, strict=True):
        host.postfix.send_message(raw, user)
        host.wait_for_mail(user)
    move_by_append(host, flagged, "Junk", "INBOX")
    move_by_append(host, missed, "INBOX", "Junk")
    move_messages(host, undone, "INBOX", "Junk")
    move_by_append(host, undone, "Junk", "INBOX")
    assert [train_and_list_labels(host, user) for user in (flagged, missed, undone)] == [
        [("ham", True)],
        [("spam", True)],
        [("ham", True)],
    ]
    move_by_append(host, missed, "Junk", "INBOX")
    assert train_and_list_labels(host, missed) == [("ham", True)]


def test_uploading_a_mailbox_makes_no_corrections(host):
    user = create_user()
    with host.dovecot.connect_imap(user) as client:
        client.multiappend("INBOX", generate_sample_mail(False, 60, seed=8))
        client.multiappend("Junk", generate_sample_mail(True, 5, seed=8))
    assert train_and_list_labels(host, user) == [("spam", False)] * 5


def build_imap_url(host, user, folder):
    return f"imaps://{user.replace('@', '%40')}@127.0.0.1:{host.dovecot.imaps_port}/{folder}"


@pytest.mark.parametrize("over_imap", [False, True])
def test_our_own_verdict_is_not_learned_until_it_is_read(host, over_imap):
    user = create_user()
    host.postfix.send_message(generate_sample_mail(True, 1, seed=4 + over_imap)[0], user)
    assert host.wait_for_mail(user)[0].folder == "Junk"
    junk = build_imap_url(host, user, "Junk") if over_imap else host.dovecot.get_maildir(user, "Junk")
    assert host.site.train("--spam", junk).stdout.startswith("0 learned")
    with host.dovecot.connect_imap(user) as client:
        client.select_folder("Junk")
        client.add_flags(client.search(), r"\Seen")
    assert host.site.train("--spam", junk).stdout.startswith("1 learned")


def test_a_second_run_fetches_only_new_uids(host):
    user, mail = create_user(), generate_sample_mail(False, 5, seed=6)

    def list_body_counts():
        """Dovecot logs how many bodies each session read."""
        return re.findall(rf"imap\({user}\).* body_count=(\d+)", host.dovecot.log)

    for batch in mail[:3], mail[3:], []:
        host.dovecot.deliver_messages(user, *batch)
        assert host.site.train("--ham", build_imap_url(host, user, "INBOX")).stdout.startswith(
            f"{len(batch)} learned"
        )
    wait_until(lambda: len(list_body_counts()) == 3, 30)
    assert list_body_counts() == ["3", "2", "0"]
