"""The personal rules together, for several recipients and for aliases with several owners."""

import pytest

from milter_nb.message.reader import Reader
from milter_nb.message.status_header import AuthenticationResults
from milter_nb.owners import Recipient
from milter_nb.scoring.scorer import Scorer
from milter_nb.senders.correspondents import CorrespondentStore
from milter_nb.senders.recorder import CorrespondentRecorder
from tests.senders.test_reputation import ReputationSite, build_signed, build_three
from tests.support.messages import KIM, LEE, build_message

BOSS, DAEMON, PAT = "boss@example.com", "mailer-daemon@example.com", "pat@example.org"
IN_REPLY_TO = "In-Reply-To: <1@example.org>"
READER = Reader()


@pytest.fixture
def users(site):
    return ReputationSite(site)


def send_message(site, login, *recipients):
    message = READER.read_incoming(build_message(login, "Message-ID: <1@example.org>", spam=False))
    recorder = CorrespondentRecorder(CorrespondentStore(site.settings), pytest.fail)
    recorder.record_outgoing(message, login, [address.encode() for address in recipients])


def get_result(site, raw, *owner_groups, dkim="aligned:example.com"):
    """Return the verdict and reason in the milter, for one recipient per item of `owner_groups`."""
    scorer = Scorer(site.settings)
    scorer.refresh()
    recipients = [Recipient(owners[0], tuple(owners)) for owners in owner_groups]
    verdict = scorer.score_incoming(READER.read_incoming(raw, AuthenticationResults(dkim)), recipients)
    return "-" if verdict.name == "unscored" else f"{verdict.name} {verdict.reason}"


def test_a_block_needs_every_recipient_and_every_owner(site, users):
    for user in KIM, LEE:
        users.label_spam(*build_three(build_signed), user=user)
    raw = build_message(BOSS)
    assert get_result(site, raw, [KIM], [LEE]) == get_result(site, raw, [KIM, LEE]) == "spam personal"
    assert get_result(site, raw, [KIM], [PAT]) == get_result(site, raw, [KIM, PAT]) == "-"
    send_message(site, PAT, BOSS)
    assert get_result(site, raw, [KIM], [PAT]) == "-"
    assert get_result(site, raw, [KIM, PAT]) == "ham correspondent"


def test_different_exemptions_agree_and_every_copy_has_the_same_reason(site, users):
    users.label_ham(build_signed())
    send_message(site, LEE, BOSS)
    assert get_result(site, build_message(BOSS), [LEE], [KIM]) == "ham personal"
    stored = build_signed(f"To: {LEE}, {KIM}").replace(b"verdict=ham", b"verdict=ham reason=personal")
    scorer = Scorer(site.settings)
    scorer.refresh()
    assert {scorer.score(stored, user).reason for user in ("", KIM, LEE)} == {"personal"}


def test_a_blocked_sender_gets_no_reply_without_its_signature_or_with_another_recipient(site, users):
    send_message(site, KIM, BOSS, LEE)
    reply = build_message(BOSS, IN_REPLY_TO)
    assert get_result(site, reply, [KIM], [LEE], dkim="none") == "ham reply"
    users.label_spam(*build_three(build_signed))
    assert get_result(site, reply, [KIM]) == "spam personal"
    assert get_result(site, reply, [KIM], dkim="none") == "-"
    assert get_result(site, reply, [KIM], [LEE]) == get_result(site, reply, [LEE], [KIM], dkim="none") == "-"


def test_junked_backscatter_does_not_block_a_true_bounce(site, users):
    users.label_spam(*build_three(build_signed, author=DAEMON))
    send_message(site, KIM, BOSS)
    assert get_result(site, build_message(DAEMON, IN_REPLY_TO), [KIM]) == "ham reply"
    assert get_result(site, build_message(DAEMON), [KIM]) == "spam personal"
