"""Each sender rule through a real Postfix, Dovecot and name server, on mail that the model flags."""

import json
import re

import pytest

from milter_nb.scoring.scorer import Scorer
from tests.support.dns import run_dns_server
from tests.support.dovecot import MAIL_USER, needs_dovecot, run_dovecot
from tests.support.host import create_user, run_filtered_host
from tests.support.messages import KIM, LEE, build_ambiguous_from, build_message
from tests.support.mx import run_mx
from tests.support.postfix import needs_postfix
from tests.support.signing import Signer
from tests.support.waiting import wait_until

pytestmark = [needs_postfix, needs_dovecot]

SIGNER, FORGER = Signer("example.net"), Signer("example.com")
BOB = "bob@example.net"


@pytest.fixture(scope="module")
def host(tmp_path_factory, _trained_db):
    with run_dovecot() as dovecot, run_dns_server(SIGNER.keys | FORGER.keys) as dns:
        settings = {"dkim": True, "nameservers": [dns.address], "spam_threshold": 0.8}
        settings |= {"spool": dovecot.spool, "spool_trusted_users": [MAIL_USER]}
        with run_filtered_host(tmp_path_factory.mktemp("host"), _trained_db, dovecot, **settings) as host:
            yield host


def deliver_and_get_result(host, raw, user, addr="203.0.113.9", check_commands=False):
    """Return the folder and the reason, having checked that the stored file scores the same."""
    host.postfix.send_message(raw, user, addr=addr, name="relay.example.net")
    subject = re.search(rb"Subject: \d+ ", raw)[0]
    [stored] = wait_until(
        lambda: [delivery for delivery in host.wait_for_mail(user) if subject in delivery.raw], 30
    )
    reason = (re.findall(r"reason=(\w+)", stored["X-Spam-Status"]) or [None])[0]
    if check_commands:
        path = host.site.write_file(stored.raw)
        explained = json.loads(host.site.run("explain", "--json", "--user", user, path).stdout)
        for result in explained, *host.site.score_paths(path):
            assert (result.get("reason"), f"{result['score']:.3f}") == (reason, stored["X-Spam-Score"])
    return stored.folder, reason


def test_allow_and_block_take_effect_on_reload_and_a_bad_entry_does_not(host):
    user, entries = create_user(), ["Boss@Example.NET", "scanner@example.net 192.0.2.0/24"]
    assert deliver_and_get_result(host, SIGNER.sign(build_message("boss@example.net")), user) == (
        "Junk",
        None,
    )
    assert host.milter.reload(host.site, allow=entries, block=["@pest.example"]) == "reloaded"
    wait_until(lambda: len(host.milter.list_children()) == 2)
    assert deliver_and_get_result(
        host, SIGNER.sign(build_message("boss@example.net")), user, check_commands=True
    ) == ("INBOX", "allow")
    assert deliver_and_get_result(host, FORGER.sign(build_message("boss@example.net")), user) == (
        "Junk",
        None,
    )
    assert deliver_and_get_result(host, build_message("scanner@example.net"), user, "192.0.2.7", True) == (
        "INBOX",
        "allow",
    )
    assert deliver_and_get_result(host, build_message("scanner@example.net"), user) == ("Junk", None)

    assert "the allow entry 'boss'" in host.milter.reload(host.site, allow=["boss"])
    assert "the allow entry 'boss'" in host.site.run("serve", status=1).stderr
    host.site.configure(allow=entries)
    assert deliver_and_get_result(host, build_message("a@news.pest.example", spam=False), user) == (
        "Junk",
        "block",
    )


def test_an_ambiguous_from_or_a_replay_is_not_allowed(host):
    user, boss = create_user(), "boss@example.net"
    assert host.milter.reload(host.site, allow=[boss]) == "reloaded"
    wait_until(lambda: len(host.milter.list_children()) == 2)
    assert deliver_and_get_result(host, SIGNER.sign(build_message(boss)), user) == ("INBOX", "allow")
    for signer in FORGER, SIGNER:
        forged = signer.sign(build_message(build_ambiguous_from(f"eve@{signer.domain}", boss)))
        assert deliver_and_get_result(host, forged, user, check_commands=True)[1] is None
    for field in b"Subject: Pay now", b"To: other@example.org", b"Reply-To: eve@example.com":
        assert (
            deliver_and_get_result(host, field + b"\r\n" + SIGNER.sign(build_message(boss)), user)[1] is None
        )


def test_a_reply_and_then_a_correspondent_reach_the_inbox(host):
    user, peer = create_user(), "peer@example.net"
    host.postfix.send_message(
        build_message(user, "Message-ID: <7@example.org>", spam=False), peer, user, login=user
    )
    assert not host.wait_for_mail(peer)[0].get_values("X-Spam-.*")
    reply = build_message(peer, "In-Reply-To: <7@example.org>")
    assert deliver_and_get_result(host, reply, user, check_commands=True) == ("INBOX", "reply")
    assert deliver_and_get_result(host, SIGNER.sign(build_message(peer)), user) == ("INBOX", "correspondent")
    assert deliver_and_get_result(host, build_message(peer), user) == ("Junk", None)
    assert deliver_and_get_result(host, SIGNER.sign(build_message(peer)), create_user()) == ("Junk", None)


def test_one_move_from_junk_allows_the_sender_and_one_move_back_revokes_it(host):
    user = create_user()

    def move_messages(source, destination):
        with host.dovecot.connect_imap(user) as client:
            client.select_folder(source)
            client.move(client.search(), destination)
        host.site.train("--corrections")

    assert deliver_and_get_result(host, SIGNER.sign(build_message("shop@example.net")), user) == (
        "Junk",
        None,
    )
    move_messages("Junk", "INBOX")
    assert deliver_and_get_result(
        host, SIGNER.sign(build_message("shop@example.net")), user, check_commands=True
    ) == (
        "INBOX",
        "personal",
    )
    assert deliver_and_get_result(host, build_message("shop@example.net"), user)[1] is None
    move_messages("INBOX", "Junk")
    assert deliver_and_get_result(host, SIGNER.sign(build_message("shop@example.net")), user)[1] is None


def test_outgoing_mail_is_logged_and_recorded_only_for_its_login(trained):
    trained.configure(spam_threshold=0.8)

    def submit_message(number, spam=False, **envelope):
        return mx.submit_message(
            build_message(KIM, f"Message-ID: <{number}@example.org>", spam=spam), BOB, **envelope
        )

    def is_reply_allowed(number):
        return mx.get_reason(build_message(BOB, f"In-Reply-To: <{number}@example.org>")) == "reply"

    with run_mx(trained) as mx:
        assert re.search(
            rf"not tagged: verdict=spam score=\S+ size=\d+ login={KIM}$", submit_message(1, spam=True)
        )
        assert "verdict=ham" in submit_message(2, sender="")
        submit_message(3, login="lee@example.org")
        submit_message(4, login="lee")
        submit_message(5, login="Kim")
        submit_message(6)
        assert [*map(is_reply_allowed, range(1, 7))] == [True] + [False] * 3 + [True] * 2
    with run_mx(trained) as mx:
        assert all(is_reply_allowed(6) for _ in range(6))
        assert "warning" not in mx.milter.read_log()


def deliver_to_several(host, raw, users):
    """Return the folder, reason and `explain` output, having checked that the commands agree on a copy."""
    host.postfix.send_message(raw, users, addr="203.0.113.9", name="relay.example.net")
    subject = re.search(rb"Subject: \d+ ", raw)[0]
    [stored] = wait_until(lambda: [each for each in host.wait_for_mail(users[0]) if subject in each.raw], 30)
    reason = (re.findall(r"reason=(\w+)", stored["X-Spam-Status"]) or [None])[0]
    scorer = Scorer(host.site.settings)
    scorer.refresh()
    for owner in "", *users:
        verdict = scorer.score(stored.raw, owner)
        assert (verdict.reason, f"{verdict.score:.3f}") == (reason, stored["X-Spam-Score"])
    return stored.folder, reason, " ".join(scorer.explain(stored.raw, users[0]).remarks)


def test_a_correspondent_of_two_users_may_write_to_both_and_explain_names_the_difference(host):
    first, second, third, peer = create_user(), create_user(), create_user(), "customer@example.net"
    for user in first, second:
        host.postfix.send_message(build_message(user, spam=False), peer, user, login=user)
    raw = SIGNER.sign(build_message(peer, f"To: {first}, other@example.com, {second}"))
    assert deliver_to_several(host, raw, [first, second]) == ("INBOX", "correspondent", "")
    raw = SIGNER.sign(build_message(peer, f"To: {first}"))
    folder, reason, remarks = deliver_to_several(host, raw, [first, third])
    assert (folder, reason) == ("Junk", None)
    assert f"For {first} alone, the verdict is ham with reason=correspondent" in remarks


def test_replies_and_bounces_need_a_private_id_and_recipients_who_took_part(trained):
    trained.configure(spam_threshold=0.8)

    def submit_message(number, recipients, *fields):
        raw = build_message(KIM, f"Message-ID: <{number}@example.org>", *fields, spam=False)
        mx.submit_message(raw, recipients)

    def get_reply_reason(number, recipients=KIM):
        return mx.get_reason(build_message(BOB, f"In-Reply-To: <{number}@example.org>"), recipients)

    def get_bounce_reason(number):
        raw = build_message("MAILER-DAEMON@example.net") + b"\nMessage-ID: <%d@example.org>\n" % number
        return mx.get_reason(raw, sender="")

    def receive_post(address, **session):
        mx.get_reason(
            build_message("ann@example.com", f"List-Post: <mailto:{address}>", spam=False), **session
        )

    with run_mx(trained) as mx:
        submit_message(1, [BOB, LEE])
        receive_post(BOB, sender="bounces@example.net", name="mx.stranger.example")
        receive_post("chess@example.com", sender="chess-bounces@example.com", name="mx.example.com")
        submit_message(2, [BOB, "chess@example.com"])
        submit_message(3, [BOB])
        submit_message(4, [BOB], "Subject: unsubscribe")
        assert [*map(get_reply_reason, range(1, 5))] == ["reply", "spam", "reply", "spam"]
        assert [*map(get_bounce_reason, (1, 2, 9))] == ["reply", "spam", "spam"]
        assert [get_reply_reason(number, [KIM, LEE]) for number in (1, 3)] == ["reply", "spam"]
