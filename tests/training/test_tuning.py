"""Loose bounds on the error rates for overlapping classes, and legitimate mail that a site has not seen."""

from contextlib import closing
from zlib import crc32

import pytest

from milter_nb.config import Settings
from milter_nb.scoring.model_scorer import ModelScorer
from milter_nb.store.model_file import MODEL_FILE
from milter_nb.store.records import LabelPriority
from tests.support.classifier import InProcessClassifier
from tests.support.noisy_mail import Connection, Delivery, generate_deliveries, generate_stored_mail
from tests.support.reading import read_message

NEW_SPAM, NEW_HAM = generate_stored_mail(True, 300, seed=1), generate_stored_mail(False, 500, seed=1)


def build_stored_message(author, subject, body, *fields):
    domain = author.rstrip(">").partition("@")[2]
    header = [
        f"From: {author}",
        "To: kim@example.org",
        f"Subject: {subject}",
        f"Message-ID: <{crc32(body.encode()):x}@{domain}>",
        *fields,
    ]
    connection = Connection(
        f"mail.{domain}", f"mail.{domain}", f"3fff:{crc32(domain.encode()) % 4096:x}::25", True
    )
    return Delivery("\n".join([*header, "", body]).encode(), connection).stored


def build_bounce(domain, original):
    recipient = f"{crc32(original):x}@{domain}"
    body = (
        f"--b\nContent-Type: text/plain\n\nThis is the mail system at host mail.{domain}.\n\n"
        "I'm sorry to have to inform you that your message could not be delivered to one or more recipients.\n\n"
        f"<{recipient}>: unknown user\n--b\nContent-Type: message/delivery-status\n\n"
        f"Reporting-MTA: dns; mail.{domain}\n\nFinal-Recipient: rfc822; {recipient}\nAction: failed\nStatus: 5.1.1\n"
        f"--b\nContent-Type: message/rfc822\n\n{original.decode()}\n--b--\n"
    )
    return build_stored_message(
        f"Mail Delivery System <MAILER-DAEMON@{domain}>",
        "Undelivered Mail Returned to Sender",
        body,
        "Auto-Submitted: auto-replied",
        "Content-Type: multipart/report; report-type=delivery-status; boundary=b",
    )


UNFAMILIAR_HAM = {
    "newsletter": build_stored_message(
        "Fernhill Garden <news@fernhill.example>",
        "This week in the store: the spring collection",
        "<h1>Spring is here</h1><p>Our new seed collection is online now, and members save on delivery this week.</p>"
        '<p><a href="https://fernhill.example/spring">View the collection</a></p><p>You receive this because you '
        'subscribed. <a href="https://fernhill.example/leave">Unsubscribe</a></p>',
        "List-Unsubscribe: <https://fernhill.example/leave>",
        "Content-Type: text/html; charset=utf-8",
    ),
    "password reset": build_stored_message(
        "Quillbox <no-reply@quillbox.example>",
        "Reset your password",
        "<p>We received a request to reset the password for your account.</p>"
        '<p><a href="https://quillbox.example/reset?t=81f2">Click here to confirm</a></p>'
        "<p>The link expires in one hour. If you did not ask for it, you can ignore this email.</p>",
        "Content-Type: text/html; charset=utf-8",
    ),
    "short note": build_stored_message(
        "Ines Roca <ines@roca.example>", "Saturday", "Are you free for lunch? Please reply today.\n\nInes\n"
    ),
}


def train_classifier(directory, spam_count, ham_count, **ham_options):
    return InProcessClassifier(directory, min_lessons=None).train(
        generate_stored_mail(True, spam_count), generate_stored_mail(False, ham_count, **ham_options)
    )


def compute_flagged_rate(classifier, messages):
    return sum(classifier.get_verdict(raw).name == "spam" for raw in messages) / len(messages)


@pytest.mark.parametrize(
    ("spam_count", "ham_count", "max_miss_rate", "max_false_positive_rate"),
    [(0, 100, 0.55, 0.02), (20, 50, 0.38, 0.01), (50, 200, 0.33, 0.01), (400, 800, 0.27, 0.01)],
)
def test_error_rates_are_bounded(tmp_path, spam_count, ham_count, max_miss_rate, max_false_positive_rate):
    classifier = train_classifier(tmp_path, spam_count, ham_count)
    assert 1 - compute_flagged_rate(classifier, NEW_SPAM) <= max_miss_rate
    assert compute_flagged_rate(classifier, NEW_HAM) <= max_false_positive_rate


def test_the_base_model_contributes_to_a_young_site_model(tmp_path):
    """The site's examples have no connection, so only the base model can weigh it."""
    spam, ham = (
        [delivery.content for delivery in generate_deliveries(is_spam, count)]
        for is_spam, count in ((True, 20), (False, 50))
    )
    InProcessClassifier(tmp_path).train(spam, ham)
    delivery = generate_deliveries(True, 1, seed=1)[0]
    with closing(ModelScorer(tmp_path / MODEL_FILE, Settings())) as scorer:
        verified, unverified = (
            scorer.score(
                read_message(delivery.replace_connection(name=name, has_tls=has_tls).stored).excerpt
            ).score
            for name, has_tls in ((delivery.connection.helo, True), ("unknown", False))
        )
    assert unverified > verified + 1.5


@pytest.mark.parametrize(("spam_count", "tolerated"), [(20, set()), (150, set()), (400, {"newsletter"})])
def test_a_site_with_only_technical_ham_does_not_flag_other_kinds(tmp_path, spam_count, tolerated):
    """A quarter of the spam is shop offers. A hundred such lessons do outweigh the background newsletters."""
    classifier = train_classifier(tmp_path, spam_count, 300, topics=["technical"])
    assert {
        kind for kind, raw in UNFAMILIAR_HAM.items() if classifier.get_verdict(raw).name == "spam"
    } <= tolerated
    assert compute_flagged_rate(classifier, NEW_SPAM) > 0.6


def test_three_backscatter_corrections_do_not_flag_a_true_bounce(tmp_path):
    classifier = train_classifier(tmp_path, 60, 200)
    backscatter = [build_bounce(f"remote{index}.example", NEW_SPAM[index]) for index in range(3)]
    classifier.train(spam=backscatter, user="ann", rank=LabelPriority.EXPLICIT)
    sent_mail = generate_stored_mail(False, 20, seed=1, topics=["technical", "office"])
    bounces = [build_bounce("partner.example", raw) for raw in sent_mail]
    assert compute_flagged_rate(classifier, bounces) == 0
