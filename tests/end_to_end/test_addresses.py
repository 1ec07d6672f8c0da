"""After `setup`, a rescue applies at every address of its user, and at no other user's."""

import re
import subprocess
from contextlib import contextmanager
from itertools import count

import pytest

from milter_nb.samples import generate_sample_mail
from tests.support.dovecot import IS_24, MAIL_USER, needs_dovecot, run_dovecot
from tests.support.host import run_unfiltered_host
from tests.support.postfix import needs_postfix
from tests.support.site import BIN
from tests.support.waiting import wait_until

pytestmark = [needs_postfix, needs_dovecot]

[SPAM] = generate_sample_mail(True, 1, seed=3)
_numbers = count()


@contextmanager
def run_site(root, db, dovecot_settings, **main_cf):
    """Run a host that has no owner settings, with the address file that `setup` prints."""
    with (
        run_dovecot(extra=dovecot_settings) as dovecot,
        run_unfiltered_host(
            root, db, dovecot, main_cf=main_cf, spool=dovecot.spool, spool_trusted_users=[MAIL_USER]
        ) as host,
    ):
        host.site.configure(spam_threshold=1e-100)  # So that only a rule, and no lesson, prevents the flag.
        options = ["--postfix-config", host.postfix.config_dir, "--dovecot-config", dovecot.config]
        command = [BIN / "milter-nb", "setup", "--root", root, *options, "--print", "postfix-addresses.json"]
        (root / "postfix-addresses.json").write_bytes(subprocess.check_output(command))
        with host.site.run_milter(listen=host.address):
            yield host


def deliver_newsletter(host, sender, recipient, login):
    """Send a newsletter that the model flags to `recipient`, and return the copy that `login` receives."""
    subject = b"Subject: %d " % next(_numbers)
    raw = re.sub(rb"(?m)^From: .*", b"From: " + sender.encode(), SPAM).replace(b"Subject: ", subject)
    host.postfix.send_message(raw, recipient, sender, addr="192.0.2.7")
    return wait_until(lambda: [each for each in host.wait_for_mail(login) if subject in each.raw], 30)[0]


def assert_rescue_applies(host, login, own_address, other_address, other_login):
    sender = f"news{next(_numbers)}@example.com"
    assert deliver_newsletter(host, sender, own_address, login).folder == "Junk"
    with host.dovecot.connect_imap(login) as client:
        client.select_folder("Junk")
        client.move(client.search(["FROM", sender]), "INBOX")
    host.site.train("--corrections")
    delivered = deliver_newsletter(host, sender, own_address, login)
    assert delivered.folder == "INBOX"
    assert b"reason=personal" in delivered.raw
    assert deliver_newsletter(host, sender, other_address, other_login).folder == "Junk"


@pytest.fixture(scope="module")
def virtual_host(tmp_path_factory, _trained_db):
    root = tmp_path_factory.mktemp("host")
    aliases = (
        "@example.net=ann@example.net, pat@example.net=pat@example.net, "
        "{team@example.org = bob@example.org, eve@example.org}"
    )
    with run_site(
        root,
        _trained_db,
        "recipient_delimiter = -",
        recipient_delimiter="-",
        virtual_alias_maps=f"inline:{{ {aliases} }}",
    ) as host:
        yield host


@pytest.mark.parametrize(
    ("login", "address"),
    [
        ("ann@example.net", "anything@example.net"),
        ("kim@example.org", "kim-shop@example.org"),
        ("bob@example.org", "team@example.org"),
    ],
)
def test_a_rescue_applies_to_mail_for_an_alias(virtual_host, login, address):
    assert_rescue_applies(virtual_host, login, address, "pat@example.net", "pat@example.net")


def test_a_rescue_under_the_unicode_domain_applies_to_the_ascii_domain(virtual_host):
    """Dovecot's LMTP service lacks SMTPUTF8, so only the ASCII form can be delivered."""
    host, sender, address = virtual_host, "idn@example.com", "jo@xn--bcher-kva.example"
    flagged = deliver_newsletter(host, sender, address, address)
    assert flagged.folder == "Junk"
    host.site.train("--user", "jo@bücher.example", "--ham", host.site.write_file(flagged.raw))
    assert deliver_newsletter(host, sender, address, address).folder == "INBOX"


@pytest.fixture(scope="module")
def bare_login_host(tmp_path_factory, _trained_db):
    with run_site(
        tmp_path_factory.mktemp("host"),
        _trained_db,
        f"auth_username_format = {'%{user | username | lower}' if IS_24 else '%Ln'}",
        virtual_mailbox_domains="example.org",
        virtual_transport="$relay_transport",
        virtual_alias_maps="inline:{ kim@example.net=pat@example.org }",
    ) as host:
        yield host


def test_a_rescue_under_a_bare_login_applies_only_to_that_users_address(bare_login_host):
    assert_rescue_applies(bare_login_host, "kim", "kim@example.org", "kim@example.net", "pat")


def test_a_block_under_a_bare_login_applies_to_that_users_address(bare_login_host):
    host, sender = bare_login_host, "pest@example.com"
    messages = [deliver_newsletter(host, sender, "kim@example.org", "kim").raw for _ in range(3)]
    host.site.train("--user", "kim", "--spam", host.site.write_folder(messages))
    delivered = deliver_newsletter(host, sender, "kim@example.org", "kim")
    assert delivered.folder == "Junk"
    assert b"reason=personal" in delivered.raw
