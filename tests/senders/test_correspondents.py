"""The reply and correspondent rules, and their database."""

import os
import sqlite3
import tempfile
import time
from contextlib import closing
from itertools import permutations

import pytest

from milter_nb.config import DAY, Settings
from milter_nb.message.reader import Reader
from milter_nb.message.status_header import NO_RESULTS, AuthenticationResults
from milter_nb.owners import Recipient
from milter_nb.scoring.scorer import Scorer
from milter_nb.senders import correspondents
from milter_nb.senders.correspondents import (
    CORRESPONDENTS_FILE,
    CorrespondentStore,
    create_erasure_record,
    create_record,
)
from milter_nb.senders.recorder import CorrespondentRecorder
from milter_nb.senders.throttling import throttle_warnings
from milter_nb.store.keys import compute_owner_id
from tests.support.messages import KIM, LEE, add_delivery_headers, add_dkim_pass, build_message

BOB, LIST = "bob@example.net", "chess@example.com"
READER = Reader()
MESSAGE_ID = "<1234.abc@example.org>"
IN_REPLY_TO = f"In-Reply-To: {MESSAGE_ID}"


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def shared_store(site):
    return CorrespondentStore(site.settings, is_scoring=True)


@pytest.fixture
def scorer(site, shared_store, warnings):
    return Scorer(site.settings, warnings.append, shared_store)


@pytest.fixture
def recorder(shared_store, warnings):
    return CorrespondentRecorder(shared_store, throttle_warnings(warnings.append))


def send_message(recorder, *fields, to=(BOB,)):
    raw = build_message(KIM, f"Message-ID: {MESSAGE_ID}", *fields, spam=False)
    recorder.record_outgoing(READER.read_incoming(raw), KIM, [address.encode() for address in to])


def score_incoming(scorer, raw, owners, dkim=None, dmarc=None):
    message = READER.read_incoming(raw, AuthenticationResults(dkim, dmarc=dmarc))
    return scorer.score_incoming(message, [Recipient(owner, (owner,)) for owner in owners])


@pytest.mark.parametrize(
    ("raw", "user", "reason"),
    [
        (add_delivery_headers(build_message("Bob <BOB@example.net>", IN_REPLY_TO)), KIM, "reply"),
        (
            add_delivery_headers(
                build_message(BOB, f"References: <a@b>\n {MESSAGE_ID}\n <c@d>", "In-Reply-To: <c@d>")
            ),
            KIM,
            "reply",
        ),
        (add_delivery_headers(build_message(BOB, IN_REPLY_TO, f"List-Post: <mailto:{LIST}>")), KIM, "reply"),
        (add_dkim_pass(build_message(BOB, IN_REPLY_TO)), KIM, "reply"),
        (add_dkim_pass(build_message(BOB)), KIM, "correspondent"),
        (add_dkim_pass(build_message(BOB, "In-Reply-To: <other@example.org>")), KIM, "correspondent"),
        (add_delivery_headers(build_message(BOB)), KIM, "untrained"),
        (add_delivery_headers(build_message(BOB), dkim="pass:example.com"), KIM, "untrained"),
        (add_delivery_headers(build_message(BOB, "In-Reply-To: <other@example.org>")), KIM, "untrained"),
        (add_dkim_pass(build_message("eve@example.net", IN_REPLY_TO)), KIM, "untrained"),
        (add_dkim_pass(build_message(f"{BOB}, eve@example.net", IN_REPLY_TO)), KIM, "untrained"),
        (add_dkim_pass(build_message(BOB, IN_REPLY_TO)), LEE, "untrained"),
        (add_dkim_pass(build_message(BOB, IN_REPLY_TO, "Auto-Submitted: auto-replied")), KIM, "untrained"),
        (add_dkim_pass(build_message(BOB, IN_REPLY_TO, "Auto-Submitted: auto-generated")), KIM, "untrained"),
        (add_dkim_pass(build_message(f"Eve via Docs <{BOB}>")), KIM, "untrained"),
        (add_dkim_pass(build_message(BOB, "Reply-To: bob@example.com")), KIM, "correspondent"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_reply_and_correspondent_rules_apply_only_to_the_original_recipient(
    scorer, recorder, raw, user, reason
):
    send_message(recorder)
    assert scorer.score(raw, user).reason == reason


@pytest.mark.parametrize("address", ["invoices@example.net", "talk@lists.example", KIM])
def test_a_service_a_list_and_the_user_are_not_correspondents(scorer, recorder, address):
    send_message(recorder, to=[address])
    assert (
        scorer.score(add_dkim_pass(build_message(address, "Reply-To: eve@example.com")), KIM).name
        == "unscored"
    )


def test_a_login_with_no_domain_earns_replies_only_for_its_own_address(scorer, recorder):
    def is_reply_allowed(login, envelope_sender, peer):
        message = READER.read_incoming(
            build_message(envelope_sender, f"Message-ID: {MESSAGE_ID}", spam=False)
        )
        recorder.record_outgoing(message, login, [peer.encode()], envelope_sender)
        return score_incoming(scorer, build_message(peer, IN_REPLY_TO), [envelope_sender]).reason == "reply"

    assert not is_reply_allowed("lee", KIM, "a@example.net")
    assert is_reply_allowed("lee", LEE, "b@example.net")
    assert not is_reply_allowed("lee", KIM, "c@example.net")
    assert not is_reply_allowed(LEE, KIM, "d@example.net")
    assert not is_reply_allowed("lee", "lee@other.example", "e@example.net")
    assert is_reply_allowed("lee", LEE, "f@example.net")


def test_every_recipients_copy_of_a_reply_scores_as_it_did_in_the_milter(scorer, recorder):
    send_message(recorder, to=[BOB, LEE])
    raw = add_delivery_headers(
        build_message(BOB, IN_REPLY_TO, f"To: x@example.com, {LEE}", f"Cc: Kim <{KIM}>")
    )
    raw = f"Delivered-To: {LEE}\n".encode() + raw.replace(b"verdict=ham", b"verdict=ham reason=reply")
    reasons = [scorer.score(raw, user).reason for user in ("", LEE, "pat@example.org")]
    assert reasons == ["reply", "reply", "untrained"]


def test_a_reply_covers_only_the_recipients_who_took_part(scorer, recorder):
    send_message(recorder, to=[BOB, LEE])
    reply = build_message(BOB, IN_REPLY_TO)
    assert score_incoming(scorer, reply, [LEE, KIM]).reason == "reply"
    assert score_incoming(scorer, reply, [LEE, KIM, "pat@example.org"]).name == "unscored"


def test_a_correspondent_must_be_one_of_every_recipient(scorer, recorder):
    send_message(recorder)
    assert score_incoming(scorer, build_message(BOB), [KIM, LEE], "aligned:example.net").name == "unscored"
    assert score_incoming(scorer, build_message(BOB), [KIM, KIM], "none", "pass").reason == "correspondent"


@pytest.mark.parametrize("field", [f"List-Post: <mailto:{LIST}>", "List-Id: <chess.example.com>"])
def test_a_list_must_be_authenticated_and_is_not_a_correspondent(scorer, recorder, field):
    send_message(recorder, to=[LIST])
    assert scorer.score(add_dkim_pass(build_message(LIST, IN_REPLY_TO, field)), KIM).reason == "reply"
    assert scorer.score(add_delivery_headers(build_message(LIST, IN_REPLY_TO, field)), KIM).name == "unscored"
    assert scorer.score(add_dkim_pass(build_message(LIST, field)), KIM).name == "unscored"


def receive_post(recorder, list_address, results=NO_RESULTS, sender="x@example.com", message_id="<post@x>"):
    raw = build_message("ann@example.com", f"List-Post: <mailto:{list_address}>", f"Message-ID: {message_id}")
    raw = f"Return-Path: <{sender}>\n".encode() + raw
    recorder.record_list_address(READER.read_incoming(raw, results))


@pytest.mark.parametrize(
    ("results", "sender", "expected"),
    [
        (AuthenticationResults("pass:example.com"), "chess-bounces@example.com", "untrained"),
        (AuthenticationResults(spf="pass"), "chess-bounces@example.com", "untrained"),
        (AuthenticationResults("pass:stranger.example"), "chess-bounces@example.com", "reply"),
        (AuthenticationResults(spf="pass"), "x@stranger.example", "reply"),
        (AuthenticationResults("aligned:example.com"), "ann@example.com", "reply"),
    ],
)
def test_only_a_list_server_makes_an_address_a_list(scorer, recorder, results, sender, expected):
    send_message(recorder)
    receive_post(recorder, LIST, results, sender)
    send_message(recorder, to=[LIST, BOB])
    for author in LIST, BOB:
        assert score_incoming(scorer, build_message(author, IN_REPLY_TO), [KIM]).reason == expected
    assert scorer.score(add_dkim_pass(build_message(BOB, IN_REPLY_TO)), KIM).reason == "reply"


@pytest.mark.parametrize(
    ("to", "expected"), [([BOB, LIST], "untrained"), ([BOB], "reply")], ids=["to all", "off the list"]
)
def test_an_answer_to_an_unverified_post_is_public_if_it_goes_to_the_list(scorer, recorder, to, expected):
    send_message(recorder, to=["other@example.net"])
    receive_post(recorder, LIST)
    send_message(recorder, "In-Reply-To: <post@x>", to=to)
    assert score_incoming(scorer, build_message(BOB, IN_REPLY_TO), [KIM]).reason == expected


def test_the_copy_from_an_unknown_list_makes_an_id_public(scorer, recorder):
    send_message(recorder, to=[BOB, LIST])
    receive_post(recorder, LIST, message_id=MESSAGE_ID)
    assert score_incoming(scorer, build_message(BOB, IN_REPLY_TO), [KIM]).name == "unscored"


def test_unverified_posts_add_a_bounded_number_of_records(shared_store, recorder, monkeypatch):
    monkeypatch.setattr("milter_nb.senders.recorder._MAX_POSTS_PER_DAY", 2)
    shared_store.add_records([])
    for number in range(5):
        receive_post(recorder, LIST, message_id=f"<{number}@x>")
    assert len(shared_store.read_local_records(0, 100)[0]) == 4


DAEMON = "From: Mail Delivery System <MAILER-DAEMON@mx.example.net>\n"
REPORT = 'From: x@example.net\nContent-Type: multipart/report; report-type=%s;\n boundary="b"\n'
RETURNED = f"\n--b\nContent-Type: text/rfc822-headers\n\nMessage-Id:\n {MESSAGE_ID}\n\n--b--\n"
PLAIN_BOUNCE = f"{DAEMON}\n--- Below this line is a copy of the message.\n\nMessage-ID: {MESSAGE_ID}\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (REPORT % "delivery-status" + RETURNED, "reply"),
        (REPORT % "delivery-status" + f"References: {MESSAGE_ID}\n\nFailed.\n", "reply"),
        (f"From: postmaster@example.net\n{IN_REPLY_TO}\n\nFailed.\n", "reply"),
        (PLAIN_BOUNCE, "reply"),
        (PLAIN_BOUNCE.replace("@mx.example.net", ""), "reply"),
        (PLAIN_BOUNCE.replace("1234", "9"), "untrained"),
        (PLAIN_BOUNCE.replace(DAEMON, "From: Postmaster <eve@example.net>\n"), "untrained"),
        (PLAIN_BOUNCE.replace("---", "padding\n" * 9000), "untrained"),
        (PLAIN_BOUNCE.replace("---", "Message-ID: <guess@x>\n" * 5), "untrained"),
        (REPORT % "disposition-notification" + RETURNED, "untrained"),
    ],
    ids=range(10),
)
def test_a_bounce_that_cites_the_recipients_message_is_a_reply(scorer, recorder, text, expected):
    send_message(recorder)
    assert score_incoming(scorer, text.encode(), [KIM]).reason == expected
    assert score_incoming(scorer, text.encode(), [LEE]).reason == "untrained"


def test_a_bounce_that_cites_a_public_id_is_not_a_reply(scorer, recorder):
    send_message(recorder, to=[BOB, "talk@lists.example"])
    assert score_incoming(scorer, PLAIN_BOUNCE.encode(), [KIM]).name == "unscored"


@pytest.mark.parametrize(
    ("address", "text", "expected"),
    [
        (BOB, "Subject: Unsubscribe\n\n", "untrained"),
        (BOB, "Subject: unsubscribe 4f2a9c\n\nSent by a mail client.", "untrained"),
        (BOB, "Subject: Re: Offer\n\nSTOP\n\nOn Monday, Bob wrote:\n> Buy.", "untrained"),
        (BOB, "Subject: Re: Offer\n\nPlease remove me from your mailing list.", "untrained"),
        ("unsubscribe-4f2a@example.net", "Subject: 4f2a\n\n", "untrained"),
        (BOB, "Subject: Declined: Webinar\n\n", "untrained"),
        (BOB, 'Content-Type: text/calendar; charset=utf-8;\n method="REPLY"\n\nQkVHSU4=', "untrained"),
        (BOB, "Content-Type: application/ics\n\nBEGIN:VCALENDAR\nMETHOD:REPLY\n", "untrained"),
        (BOB, "Content-Type: text/calendar; method=REQUEST\n\nMETHOD:REQUEST\n", "correspondent"),
        (BOB, "Subject: Unsubscribe link is broken\n\nStop by at noon.", "correspondent"),
        (BOB, "Subject: Rota\n\nPlease take me off Monday's shift.", "correspondent"),
    ],
)
def test_an_unsubscribe_request_or_a_calendar_response_earns_nothing(
    scorer, recorder, address, text, expected
):
    recorder.record_outgoing(READER.read_incoming(f"From: {KIM}\n{text}".encode()), KIM, [address.encode()])
    assert scorer.score(add_dkim_pass(build_message(address)), KIM).reason == expected


@pytest.mark.parametrize(
    "field",
    [
        "Auto-Submitted: auto-replied (vacation)",
        "Auto-Submitted: Auto-Generated",
        "Precedence: bulk",
        "X-Autoreply: yes",
        "Content-Type: multipart/report; report-type=disposition-notification",
    ],
)
def test_automatic_mail_creates_no_records(scorer, recorder, field):
    send_message(recorder, field)
    assert scorer.score(add_dkim_pass(build_message(BOB, IN_REPLY_TO)), KIM).name == "unscored"


@pytest.mark.parametrize(("days", "reason"), [(29, "reply"), (31, "correspondent"), (366, "untrained")])
def test_records_expire(scorer, recorder, monkeypatch, days, reason):
    send_message(recorder, "Auto-Submitted: no")
    later = time.time() + days * DAY
    monkeypatch.setattr(time, "time", lambda: later)
    assert scorer.score(add_dkim_pass(build_message(BOB, IN_REPLY_TO)), KIM).reason == reason


def read_live_files(site):
    return b"".join(path.read_bytes() for path in site.settings.live_directory.iterdir())


def test_only_hashes_are_stored_and_erasure_removes_them(site, scorer, recorder):
    send_message(recorder)
    with closing(CorrespondentStore(site.settings)) as store:
        keys = [record.key for record in store.read_local_records(0, 10)[0]]
        assert [key in read_live_files(site) for key in keys] == [True] * 3
        assert b"example" not in read_live_files(site)
        assert store.add_records([create_erasure_record(compute_owner_id(KIM))]) == 3
    assert not any(key in read_live_files(site) for key in keys)
    assert scorer.score(add_dkim_pass(build_message(BOB, IN_REPLY_TO)), KIM).name == "unscored"


def test_records_and_erasures_are_commutative_and_idempotent(site):
    with closing(CorrespondentStore(site.settings)) as store:
        for number, order in enumerate(permutations(range(4))):
            owner, now = b"%d" % number, time.time()
            records = [
                create_record(owner + b"old", owner, now - 9),
                create_record(owner + b"both", owner, now - 9),
            ]
            records += [create_erasure_record(owner), create_record(owner + b"both", owner, now + 9)]
            for index in order * 2:
                store.add_records([records[index]])
            assert (store.has_record(owner + b"old"), store.has_record(owner + b"both")) == (False, True)


def test_the_oldest_and_the_expired_records_are_evicted(site, monkeypatch):
    monkeypatch.setattr(correspondents, "MAX_RECORDS", 10)
    with closing(CorrespondentStore(site.settings)) as store:
        store.add_records([create_record(b"%d" % number, b"kim", time.time()) for number in range(25)])
        store.add_records([create_record(b"expired", b"kim", time.time() - 2 * DAY, days=1)])
        assert [int(record.key) for record in store.read_local_records(0, 100)[0]] == [*range(15, 25)]


def test_a_held_write_lock_loses_the_record_but_mail_is_scored(
    site, shared_store, scorer, recorder, warnings
):
    send_message(recorder)
    with closing(sqlite3.connect(site.settings.live_directory / CORRESPONDENTS_FILE)) as other:
        other.execute("BEGIN IMMEDIATE")
        timeouts = []
        for _ in range(3):
            timeouts.append(shared_store._get_lock_timeout())
            send_message(recorder, to=[LIST])
        assert timeouts == [0.25, 0, 0]
        assert scorer.score(add_dkim_pass(build_message(BOB)), KIM).reason == "correspondent"
    assert ["locked" in warning for warning in warnings] == [True]
    send_message(recorder, to=[LIST])
    assert scorer.score(add_dkim_pass(build_message(LIST)), KIM).reason == "correspondent"


@pytest.mark.parametrize("is_link", [False, True])
def test_an_unusable_file_is_reported_once_and_its_replacement_is_used(
    site, scorer, recorder, warnings, is_link
):
    path, other = site.settings.live_directory / CORRESPONDENTS_FILE, site.root / "other"
    path.parent.mkdir(parents=True)
    other.touch()
    path.symlink_to(other) if is_link else path.write_bytes(b"x" * 9000)
    for _ in range(3):
        send_message(recorder)
    assert ["Remove it" in warning for warning in warnings] == [True]
    assert scorer.score(add_dkim_pass(build_message(BOB)), KIM).name == "unscored"
    assert other.read_bytes() == b""
    path.unlink()
    send_message(recorder)
    assert scorer.score(add_dkim_pass(build_message(BOB)), KIM).reason == "correspondent"
    assert {file.stat().st_mode & 0o777 for file in path.parent.iterdir()} == {0o660}


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
@pytest.mark.parametrize("order", [(0, 61001, 61002), (61001, 0, 61002)])
def test_root_and_both_services_can_write_in_any_order(order):
    def add_record_as_user(user):
        """Exit without closing, as a worker does, so that the -wal and -shm files remain."""
        if child := os.fork():
            return os.waitpid(child, 0)[1]
        try:
            os.umask(0o077)
            os.setgroups([61000])
            os.setuid(user)
            store = CorrespondentStore(settings)
            store.add_records([create_record(b"%d" % user, b"kim", time.time())])
            os._exit(not store.has_record(b"%d" % order[0]))
        finally:
            os._exit(2)

    with tempfile.TemporaryDirectory() as db:  # Other users cannot enter pytest's own.
        settings = Settings(db=db)
        settings.live_directory.mkdir()
        os.chown(settings.live_directory, 61002, 61000)
        os.chmod(settings.live_directory, 0o2770)
        os.chmod(db, 0o755)
        assert [*map(add_record_as_user, order)] == [0, 0, 0]
