"""What `setup` copies from Postfix's tables, and what `doctor` reports about the rest."""

import os
import subprocess
from dataclasses import replace

import pytest

from milter_nb.config import Settings
from milter_nb.doctor.addresses import check_address_file, check_users
from milter_nb.host.dovecot import find_program
from milter_nb.host.postfix import Postconf
from milter_nb.install.addresses import AddressImport
from milter_nb.owners import OwnerResolver
from tests.support.dovecot import IS_24
from tests.support.mailboxes import make_maildir

pytestmark = pytest.mark.skipif(not find_program("postconf"), reason="needs Postfix")

MAIN_CF = """compatibility_level = 3.6
myhostname = mx.example.org
myorigin = ROOT/mailname
mydestination = example.org, ROOT/domains
recipient_delimiter = +-
alias_maps = hash:ROOT/aliases
virtual_alias_maps = inline:{ {team@example.net = ann@example.net, kim}, a@loop.example=b@loop.example },
    proxy:texthash:ROOT/virtual
virtual_mailbox_domains = example.com
virtual_mailbox_maps = inline:{ mary-ann@example.com=x }
"""
FILES = {
    "mailname": "example.org\n",
    "domains": "# A comment\nbücher.example\n",
    "aliases": 'root: kim, "|/bin/cat -u", /dev/null\npat: pat, kim\nrobot: |/bin/true\n',
    "virtual": "@example.net ann@example.net\nbob@example.net bob@example.net\nteam@example.net bob\n"
    "@old.example @example.com\nb@loop.example a@loop.example\nbob+shop@example.net kim\nsales kim\n",
    "dovecot.conf": "dovecot_config_version = 2.4.0\ndovecot_storage_version = 2.4.0\n" * IS_24,
}


def write_address_file(root, extra="", **settings):
    (root / "main.cf").write_text((MAIN_CF + extra).replace("ROOT", str(root)))
    os.utime(root / "main.cf", (0, 0))  # Postfix delays reading a recently modified file.
    subprocess.run([find_program("postalias"), "-c", root, f"hash:{root}/aliases"], check=True)
    settings = Settings(address_file=str(root / "addresses.json"), **settings)
    table = AddressImport(Postconf(str(root)), str(root / "dovecot.conf"), settings).table
    (root / "addresses.json").write_text(table.format_json())
    return settings


def list_warnings(root, settings):
    findings = [*check_address_file(settings, str(root), str(root / "dovecot.conf")), *check_users(settings)]
    return [finding.text for finding in findings if finding.level != "ok"]


def get_other_owners(settings, address):
    return set(OwnerResolver(settings).resolve_recipient(address).owners) - {address}


@pytest.fixture
def root(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def test_recipients_resolve_in_postfix_lookup_order(root):
    settings = write_address_file(root)
    expected = {
        "kim@example.org": "kim",
        "kim@xn--bcher-kva.example": "kim kim@bücher.example",
        "kim@example.com": "",
        "kim-shop@example.com": "kim@example.com",
        "mary-ann@example.com": "",
        "kim-request@example.com": "",
        "any@example.net": "ann@example.net",
        "bob@example.net": "",
        "bob-x@example.net": "bob@example.net",
        "bob+shop@example.net": "bob@example.net kim kim@example.org",
        "team@example.net": "ann@example.net kim kim@example.org",
        "sales@example.org": "kim kim@example.org",
        "sales@example.com": "",
        "root@example.org": "kim kim@example.org",
        "pat@example.org": "pat kim kim@example.org",
        "robot@example.org": "",
        "kim@old.example": "kim@example.com",
        "a@loop.example": "",
    }
    assert {address: get_other_owners(settings, address) for address in expected} == {
        address: set(owners.split()) for address, owners in expected.items()
    }
    assert OwnerResolver(settings).get_owner("kim-shop@example.com") == "kim-shop@example.com"
    assert list_warnings(root, settings) == []


@pytest.mark.skipif(not find_program("doveconf"), reason="needs Dovecot")
def test_a_bare_login_covers_virtual_domains_if_dovecot_strips_the_domain(root):
    with (root / "dovecot.conf").open("a") as file:
        file.write(
            f"protocol lmtp {{\nauth_username_format = {'%{user | username}' if IS_24 else '%Ln'}\n}}\n"
        )
    settings = write_address_file(root)
    assert get_other_owners(settings, "kim@example.com") == {"kim"}
    assert get_other_owners(settings, "kim@remote.example") == set()


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("regexp:ROOT/private", "cannot be listed"),
        ("texthash:ROOT/private", "not world-readable"),
        ("hash:ROOT/missing", "No such file"),
    ],
)
def test_a_skipped_table_is_reported_and_disables_catch_alls(root, table, cause):
    (root / "private").touch(0o600)
    settings = write_address_file(root, f"virtual_alias_maps = {table} texthash:ROOT/virtual\n")
    assert get_other_owners(settings, "any@example.net") == set()
    [warning] = list_warnings(root, settings)
    assert table.replace("ROOT", str(root)) in warning
    assert cause in warning


def test_doctor_reports_a_missing_or_outdated_copy(root):
    settings = write_address_file(root)
    assert "is missing" in list_warnings(root, Settings())[0]
    (root / "virtual").write_text("new@example.net kim\n")
    os.utime(root / "virtual", (0, 0))
    assert "out of date" in list_warnings(root, settings)[0]


def test_doctor_reports_logins_without_an_address(root):
    make_maildir(root / "mail/kim")
    settings = write_address_file(root, "mydestination =\n", scan_inbox=(f"{root}/mail/{{user}}",))
    assert "the logins kim," in list_warnings(root, settings)[0]
    assert list_warnings(root, replace(settings, owner_domain="example.com")) == []


def test_doctor_reports_a_user_name_that_contains_the_delimiter(root):
    for user in "jo", "jo-ann":
        make_maildir(root / "mail/example.com" / user)
    scan_inbox = (f"{root}/mail/{{domain}}/{{user}}",)
    settings = write_address_file(root, scan_inbox=scan_inbox)
    assert "jo@example.com to jo-ann@example.com" in list_warnings(root, settings)[0]
    (root / "map").write_text("jo-ann@example.com jo-ann@example.com\n")
    settings = write_address_file(root, scan_inbox=scan_inbox, owner_map=str(root / "map"))
    assert list_warnings(root, settings) == []
    assert get_other_owners(settings, "jo-ann@example.com") == set()
