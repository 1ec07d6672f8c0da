"""Resolution of envelope recipients by `owner_map`. tests/install/test_addresses.py covers Postfix's tables."""

import pytest

from milter_nb.config import Settings, load_settings
from milter_nb.errors import ConfigError
from milter_nb.owners import OwnerResolver

OWNER_MAP = """
team@example.org ann@example.org
team@example.org bob@example.org, eve@example.org
@example.org ann@example.org
@old.example @example.net
info@xn--bcher-kva.example bob@example.org
"""


def create_resolver(tmp_path, text=OWNER_MAP):
    (tmp_path / "map").write_text(text)
    return OwnerResolver(Settings(owner_map=str(tmp_path / "map")))


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("<Team+x@example.org>", "team@example.org ann@example.org bob@example.org eve@example.org"),
        ("any@example.org", "any@example.org ann@example.org"),
        ("bob@example.org", "bob@example.org"),
        ("kim@old.example", "kim@old.example kim@example.net"),
        ("kim@bücher.example", "kim@bücher.example kim@xn--bcher-kva.example"),
        ("kim@XN--bcher-kva.example", "kim@bücher.example kim@xn--bcher-kva.example"),
        ("info@bücher.example", "info@bücher.example info@xn--bcher-kva.example bob@example.org"),
        ("kim@xn--.example", "kim@xn--.example"),
        ("postmaster", "postmaster"),
    ],
)
def test_a_recipient_resolves_to_all_of_its_owners(tmp_path, address, expected):
    assert sorted(create_resolver(tmp_path).resolve_recipient(address).owners) == sorted(expected.split())


@pytest.mark.parametrize("user", ["pat@example.org", "team@example.org", "kim@old.example", "@example.org"])
def test_a_catch_all_or_a_shared_alias_renames_no_user(tmp_path, user):
    assert create_resolver(tmp_path).get_owner(user) == user


def test_the_names_of_one_mailbox_form_one_group(tmp_path):
    resolve = create_resolver(tmp_path).resolve_recipient
    assert resolve("kim@bücher.example").list_mailboxes() == (
        ("kim@bücher.example", "kim@xn--bcher-kva.example"),
    )
    assert resolve("bob@example.org").list_mailboxes() == (("bob@example.org",),)
    assert resolve("team@example.org").list_mailboxes() == tuple(
        ("team@example.org", f"{user}@example.org") for user in ("ann", "bob", "eve")
    )


def test_an_address_cannot_map_to_a_domain(tmp_path):
    with pytest.raises(ConfigError, match="line 1: only an @domain"):
        create_resolver(tmp_path, "kim@example.org @example.net")


@pytest.mark.parametrize("content", ["", "[]", '{"origin": ""}'])
def test_a_damaged_address_file_is_reported_with_the_remedy(tmp_path, content):
    (tmp_path / "config.toml").touch()
    (tmp_path / "postfix-addresses.json").write_text(content)
    with pytest.raises(ConfigError, match=r"damaged.*setup --write"):
        OwnerResolver(load_settings(str(tmp_path / "config.toml")))
