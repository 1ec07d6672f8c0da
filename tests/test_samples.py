import re
from email import message_from_bytes, policy

import pytest

from milter_nb.samples import generate_sample_mail

MAIL = generate_sample_mail(True, 100) + generate_sample_mail(False, 100)


def test_the_same_seed_gives_the_same_mail():
    assert generate_sample_mail(True, 100) == MAIL[:100]


def test_messages_differ_within_and_between_seeds():
    assert (
        len({*MAIL, *generate_sample_mail(True, 1000, seed=1), *generate_sample_mail(False, 1000, seed=1)})
        == 2200
    )


def test_messages_are_well_formed():
    for raw in MAIL:
        message = message_from_bytes(raw, policy=policy.strict)
        assert all(message[name] for name in ("Received", "From", "To", "Subject", "Date", "Message-ID"))
        assert message.get_body().get_content().strip()
        assert not re.search(rb"[\r{}|]", raw)


@pytest.mark.parametrize("mail", [MAIL[:100], MAIL[100:]], ids=["spam", "ham"])
def test_each_class_comes_in_every_form(mail):
    forms = {message_from_bytes(raw).get_content_type() for raw in mail}
    assert forms == {"text/plain", "text/html", "multipart/alternative", "multipart/mixed"}


def test_hosts_and_addresses_are_reserved_for_examples():
    hosts = set(re.findall(r"(?:@|://|\[(?=\d)|Received: from )([\w.-]*\w)", b"".join(MAIL).decode()))
    reserved = r"(.+\.)?example(\.org|\.net)?|(192\.0\.2|198\.51\.100|203\.0\.113)\.\d+"
    assert len(hosts) > 50
    assert [host for host in hosts if not re.fullmatch(reserved, host)] == []
