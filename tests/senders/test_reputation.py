"""Per-user sender reputation, derived from each user's training examples."""

import os
import time

import pytest

from milter_nb.dataset.label_rules import Action, LabelRequest
from milter_nb.dataset.parsing import parse_mail
from milter_nb.dataset.writer import ExampleWriter, WriteRequest
from milter_nb.scoring.scorer import Scorer
from milter_nb.senders.reputation import REPUTATION_FILE
from milter_nb.store.examples import open_store
from milter_nb.store.keys import compute_owner_id
from milter_nb.store.records import LabelPriority, LabelSource
from milter_nb.training.publishing import update_reputation_file
from tests.support.messages import KIM, LEE, add_delivery_headers, add_dkim_pass, build_message

BOSS = "The Boss <boss@example.com>"
USUAL_CLIENT, NEARBY_CLIENT, OTHER_CLIENT = "192.0.2.7", "192.0.2.200", "203.0.113.9"


class ReputationSite:
    """Stores examples without fitting a model, so that any verdict comes from sender reputation."""

    def __init__(self, site):
        self.site, self.warnings = site, []
        self._scorer = Scorer(site.settings, self.warnings.append)

    def train(
        self, is_spam, mail, user=KIM, how=LabelSource.MOVE, rank=LabelPriority.EXPLICIT, has_fingerprint=True
    ):
        with open_store(self.site.db) as store:
            requests = []
            for raw in mail:
                label_request = LabelRequest(
                    Action(is_spam), compute_owner_id(user), rank, label_source=how, labeled_at=time.time()
                )
                parsed = parse_mail(raw, is_owned=has_fingerprint)
                if how == LabelSource.SCAN:
                    label_request, parsed = (
                        label_request._replace(labeled_at=0),
                        parsed._replace(received_at=parsed.received_at or 2**40),
                    )
                requests.append(WriteRequest("test", parsed, label_request))
            ExampleWriter(store, self.site.settings, None).write_requests(requests, in_sequence=True)
            update_reputation_file(store)

    def label_ham(self, *mail, **options):
        self.train(False, mail, **options)

    def label_spam(self, *mail, **options):
        self.train(True, mail, **options)

    def get_verdicts(self, *mail, user=KIM):
        """Return one word for each message: its verdict, or a dash if no reputation rule applies."""
        self._scorer.refresh()
        verdicts = [self._scorer.score(raw, user) for raw in mail]
        assert {verdict.reason for verdict in verdicts} <= {"personal", "untrained"}
        return " ".join(verdict.name.replace("unscored", "-") for verdict in verdicts)


@pytest.fixture
def users(site):
    return ReputationSite(site)


def build_unsigned(client=USUAL_CLIENT, author=BOSS, **route):
    return add_delivery_headers(build_message(author), client, **route)


def build_signed(*fields, author=BOSS):
    return add_dkim_pass(build_message(author, *fields), client=USUAL_CLIENT)


def build_three(build, *arguments, **options):
    return [build(*arguments, **options) for _ in range(3)]


@pytest.mark.parametrize("has_fingerprint", [True, False], ids=["current format", "format 1"])
def test_one_ham_correction_allows_for_that_user_and_one_spam_correction_revokes_it(users, has_fingerprint):
    users.label_ham(build_signed(), has_fingerprint=has_fingerprint)
    assert (
        users.get_verdicts(
            build_signed(),
            build_signed(author="BOSS@example.com"),
            build_unsigned(),
            build_unsigned(OTHER_CLIENT),
        )
        == "ham ham - -"
    )
    assert (
        users.get_verdicts(build_signed(), user=LEE)
        == users.get_verdicts(build_signed(author="other@example.com"))
        == "-"
    )
    users.label_spam(*build_three(build_unsigned, OTHER_CLIENT), has_fingerprint=has_fingerprint)
    assert users.get_verdicts(build_signed(), build_unsigned(OTHER_CLIENT), build_unsigned()) == "ham spam -"
    users.label_spam(build_signed())
    assert users.get_verdicts(build_signed()) == "-"


def test_an_unsigned_sender_is_scoped_to_its_network(users):
    users.label_ham(build_unsigned())
    forged = add_delivery_headers(build_unsigned(), OTHER_CLIENT)
    assert (
        users.get_verdicts(
            build_unsigned(NEARBY_CLIENT), build_signed(), build_unsigned(OTHER_CLIENT), forged
        )
        == "ham ham - -"
    )
    users.label_spam(build_unsigned(OTHER_CLIENT))
    assert users.get_verdicts(build_unsigned()) == "ham"
    users.label_spam(build_unsigned())
    assert users.get_verdicts(build_unsigned(), build_signed()) == "- -"
    users.label_ham(build_unsigned("IPv6:2001:db8:1:2::7"))
    assert (
        users.get_verdicts(build_unsigned("IPv6:2001:db8:1:2::8"), build_unsigned("IPv6:2001:db8:1:3::7"))
        == "ham -"
    )
    users.label_spam(build_signed())
    assert users.get_verdicts(build_unsigned("IPv6:2001:db8:1:2::7")) == "-"


@pytest.mark.parametrize(
    "route",
    [
        {"name": "mail-ej1-f41.google.com"},
        {"client": "40.107.1.1"},
        {"client": "10.0.0.5"},
        {"client": "127.0.0.1"},
        {"name": "mx2.example.org"},
    ],
)
def test_a_provider_or_a_relay_is_not_a_scope(users, route):
    users.label_ham(build_unsigned(**route))
    assert users.get_verdicts(build_unsigned(**route)) == "-"
    users.label_spam(*build_three(build_unsigned, **route))
    assert users.get_verdicts(build_unsigned(**route)) == "-"


def test_a_client_that_delivers_mail_from_many_domains_is_a_relay(users):
    users.label_ham(build_unsigned())
    others = [build_unsigned(author=f"a@domain{number}.example") for number in range(9)]
    users.train(False, others, LEE, LabelSource.SCAN, LabelPriority.INFERRED)
    assert users.get_verdicts(build_unsigned()) == "-"


def test_three_spam_labels_block_any_display_name_until_a_ham_correction(users):
    users.label_spam(build_signed(), build_signed(author="One <boss@example.com>"))
    assert users.get_verdicts(build_signed()) == "-"
    users.label_spam(build_signed("Reply-To: a@example.net"))
    assert (
        users.get_verdicts(build_signed(author="X via Y <boss@example.com>"), build_unsigned(OTHER_CLIENT))
        == "spam -"
    )
    users.label_ham(build_signed())
    assert users.get_verdicts(build_signed()) == "ham"


def test_an_unaligned_signer_scopes_a_block_but_not_an_allow(users):
    users.label_ham(build_unsigned(dkim="pass:example.net"))
    assert users.get_verdicts(build_unsigned(OTHER_CLIENT, dkim="pass:example.net")) == "-"
    users.label_spam(*build_three(build_unsigned, dkim="pass:example.net"))
    assert (
        users.get_verdicts(
            build_unsigned(OTHER_CLIENT, dkim="pass:example.net"),
            build_unsigned(OTHER_CLIENT),
            build_signed(),
        )
        == "spam - -"
    )


@pytest.mark.parametrize(
    ("author", "fields"),
    [
        ("chess@example.com", ["List-Post: <mailto:Chess@example.com>"]),
        ("chess@example.com", ["List-Id: <chess.example.com>", "To: chess@example.com"]),
        ("chess@example.com", [*["Precedence: x"] * 150, "List-Post: <mailto:chess@example.com>"]),
        ('"Ann (via Docs)" <share@example.com>', []),
        ("Invoices <billing@example.com>", ["Reply-To: ann@example.net"]),
        ("Ann <dse@eumail.docusign.net>", []),
    ],
)
def test_a_list_or_a_service_is_never_allowed(users, author, fields):
    users.label_ham(*build_three(build_signed, *fields, author=author))
    assert users.get_verdicts(build_signed(*fields, author=author), build_signed(author=author)) == "- -"


def test_labeling_list_posts_as_spam_does_not_block_the_list(users):
    post = "List-Post: <mailto:boss@example.com>"
    users.label_spam(*build_three(build_signed, post))
    assert users.get_verdicts(build_signed(post)) == "-"


def test_a_newsletter_is_allowed_only_with_the_same_display_name(users):
    fields = "List-Id: <news.example.com>", "Reply-To: help@shop.example.com"
    users.label_ham(build_signed(*fields))
    assert (
        users.get_verdicts(build_signed(*fields), build_signed(*fields, author="Eve <boss@example.com>"))
        == "ham -"
    )


def test_a_sender_with_an_external_reply_to_is_allowed_only_with_that_reply_to(users):
    club, other = "Reply-To: secretary@example.net", "Reply-To: eve@example.net"
    users.label_ham(build_signed(club))
    assert (
        users.get_verdicts(
            build_signed(club), build_signed(other), build_signed(club, author="Eve <boss@example.com>")
        )
        == "ham - -"
    )


@pytest.mark.parametrize(("name", "expected_after_rename"), [("Acme Plumbing", "-"), ("Example Shop", "ham")])
def test_a_role_address_that_names_someone_else_may_be_a_service(users, name, expected_after_rename):
    users.label_ham(build_signed(author=f"{name} <noreply@example.com>"))
    later = [build_signed(author=f"{display_name} <noreply@example.com>") for display_name in (name, "Eve")]
    assert users.get_verdicts(*later) == f"ham {expected_after_rename}"


def test_a_blocked_sender_stays_blocked_with_forged_list_fields(users):
    users.label_spam(*build_three(build_unsigned))
    assert (
        users.get_verdicts(
            add_delivery_headers(build_message(BOSS, "List-Post: <mailto:a@example.net>"), USUAL_CLIENT)
        )
        == "spam"
    )


def test_folder_training_needs_three_examples_and_a_report_does_not_count(users):
    users.label_ham(build_signed(), how=LabelSource.REPORT)
    users.label_ham(build_signed(), build_signed(), how=LabelSource.FOLDER, rank=LabelPriority.BATCH)
    assert users.get_verdicts(build_signed()) == "-"
    users.label_ham(build_signed(), how=LabelSource.FOLDER, rank=LabelPriority.BATCH)
    assert users.get_verdicts(build_signed()) == "ham"


def test_inferred_ham_allows_only_a_sender_that_another_user_labeled_as_spam(users):
    users.train(False, build_three(build_signed), KIM, LabelSource.SCAN, LabelPriority.INFERRED)
    assert users.get_verdicts(build_signed()) == "-"
    users.label_spam(build_signed(), user=LEE)
    assert users.get_verdicts(build_signed()) == "ham"


def test_inferred_spam_revokes_an_allow_only_if_it_is_newer(users):
    users.label_ham(build_signed())
    old = build_signed().replace(b"id 4A1B2C", b"id 4A1B2C; 1 Jan 2020 00:00:00 +0000")
    users.train(True, [old], KIM, LabelSource.SCAN, LabelPriority.INFERRED)
    assert users.get_verdicts(build_signed()) == "ham"
    users.train(True, build_three(build_signed), KIM, LabelSource.SCAN, LabelPriority.INFERRED)
    assert users.get_verdicts(build_signed()) == "-"


def test_over_fifty_moves_in_an_hour_allow_no_sender(users):
    users.label_spam(build_signed(), user=LEE)
    users.label_ham(*(build_signed() for _ in range(50)))
    assert users.get_verdicts(build_signed()) == "ham"
    users.label_ham(build_signed())
    assert users.get_verdicts(build_signed()) == "-"


def test_the_commands_create_undo_and_erase_a_reputation_rule(users, site):
    for command in ["--undo", "--user", KIM, "--since", "2020-01-01"], ["--erase-user", KIM]:
        site.train("--user", "Kim+x@Example.org", "--ham", site.write_file(build_signed()))
        assert users.get_verdicts(build_signed()) == "ham"
        site.train(*command)
        assert users.get_verdicts(build_signed()) == "-"


def test_a_corrupt_file_is_reported_once_and_rebuilt(users, site):
    users.label_ham(build_signed())
    assert users.get_verdicts(build_signed()) == "ham"
    valid_content = (site.db / REPUTATION_FILE).read_bytes()
    os.truncate(site.db / REPUTATION_FILE, len(valid_content) - 8)
    assert users.get_verdicts(build_signed(), build_signed()) == "ham ham"
    assert ["is damaged" in warning for warning in users.warnings] == [True]
    users.label_ham()
    assert (site.db / REPUTATION_FILE).read_bytes() == valid_content
