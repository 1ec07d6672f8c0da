import pytest

from milter_nb.config import MODELS
from milter_nb.features.extractor import FEATURE_CONFIGS, Extractor
from milter_nb.message.excerpt import join_sections, split_sections
from tests.support.classifier import InProcessClassifier
from tests.support.noisy_mail import generate_deliveries
from tests.support.reading import read_message

DELIVERIES = generate_deliveries(False, 81)


def list_connection_features(excerpt):
    features = Extractor(FEATURE_CONFIGS["fused"], ()).extract_with_names(excerpt)[2]
    return [
        name
        for field, name in features
        if field == "fact" and name.startswith(("connection", "client", "HELO"))
    ]


def test_old_excerpts_and_headerless_text_have_no_connection_features():
    excerpt = read_message(DELIVERIES[0].replace_connection(has_tls=True).stored).excerpt
    assert "connection with TLS" in list_connection_features(excerpt)
    *sections, annotations = split_sections(excerpt)
    old_lines = [line for line in annotations.split(b"\n") if not line.startswith((b"tls ", b"client-name "))]
    assert list_connection_features(join_sections(*sections, b"\n".join(old_lines))) == []
    assert list_connection_features(read_message("The quick rabbit rests").excerpt) == []


def test_a_content_filters_received_field_is_not_the_connection():
    filter_fields = (
        b"Received: from localhost (localhost [127.0.0.1])\n\tby mx.example.org (Postfix) with ESMTP id 1\n"
        b"Received: from mx.example.org ([127.0.0.1])\n\tby localhost (amavisd-new) with ESMTP id 2\n"
    )
    tagged = DELIVERIES[0].stored.replace(b"Received:", b"X-Spam-Status: No, verdict=ham\nReceived:", 1)
    filtered = tagged.replace(b"X-Spam-Status:", filter_fields + b"X-Spam-Status:", 1)
    expected = list_connection_features(read_message(tagged).excerpt)
    assert "client name is the HELO name" in expected
    assert list_connection_features(read_message(filtered).excerpt) == expected


@pytest.mark.parametrize("model", MODELS)
def test_every_model_learns_that_tls_indicates_spam_if_it_does(tmp_path, model):
    """This is the opposite of the base model's weight, so only the site's examples can cause it."""
    with_tls, without_tls = (
        [delivery.replace_connection(has_tls=has_tls).stored for delivery in DELIVERIES]
        for has_tls in (True, False)
    )
    classifier = InProcessClassifier(tmp_path, model=model).train(with_tls[:40], without_tls[40:80])
    assert classifier.get_score(with_tls[80]) > classifier.get_score(without_tls[80])
    assert classifier.explain(with_tls[80]).weights["fact", "connection with TLS"] > 0
