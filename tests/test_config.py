import re
from dataclasses import fields
from pathlib import Path

import pytest

from milter_nb.config import Settings, load_settings
from milter_nb.errors import ConfigError
from milter_nb.owners import OwnerResolver


def load_from_text(tmp_path, text, **options):
    (tmp_path / "c.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_settings(str(tmp_path / "c.toml"), **options)


def test_options_override_the_file_which_overrides_the_defaults(tmp_path):
    settings = load_from_text(tmp_path, 'workers = 3\ndb = "a"\nphrases = "one"', db="b", workers=None)
    assert settings == Settings(workers=3, db="b", phrases=("one",))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("spam_treshold = 0.9", "no setting 'spam_treshold'. Did you mean 'spam_threshold'"),
        ("spam_threshold = 99", "spam_threshold must be a number above 0 and below 1"),
        ('dkim = "no"', "true or false"),
        ("workers = true", "whole number"),
        ("db = /var/lib", "not valid TOML.*line 1"),
        ("[serve]\nworkers = 1", r"Remove the line \[serve\]"),
        ('header_prefix = "X-A:\\nB-"', "header_prefix must be"),
        ("unsure_threshold = 0.995", "above spam_threshold"),
        ('trusted_authserv_ids = "mx.example"', r'AuthservIDWithJobID yes.*"mx.example/\{queue_id\}"'),
        ('trusted_authserv_ids = ["mx/{queue_id}", "/{queue_id}"]', "entry '/{queue_id}' is not of the form"),
        ("db = 'é'".encode("latin-1"), "not UTF-8"),
    ],
)
def test_invalid_settings_raise_descriptive_errors(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        load_from_text(tmp_path, text)


def test_a_named_file_must_exist(tmp_path):
    with pytest.raises(ConfigError, match="cannot read"):
        load_settings(str(tmp_path / "absent"))


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parent.parent / "docs/configuration.md").read_text()
    assert set(re.findall(r"^\| `([a-z_]+)` \|", manual, re.MULTILINE)) == {
        setting.name for setting in fields(Settings)
    }


def test_owner_domains_are_compared_under_idna_2008():
    get_owner = OwnerResolver(Settings(owner_domain="Straße.example")).get_owner
    assert get_owner("Kim") == get_owner("kim@STRAßE.example") == "kim@straße.example"
    assert get_owner("kim@STRASSE.example") == "kim@strasse.example"
    assert get_owner("JÖRG@BÜCHER.example") == "jörg@bücher.example"
    assert get_owner("kim@XN--bcher-kva.example") == "kim@xn--bcher-kva.example"


def test_owner_map_resolves_aliases_and_rejects_malformed_lines(tmp_path):
    (tmp_path / "map").write_bytes(
        b"\xef\xbb\xbf# Aliases\r\nSales@example.org ann\r\n\r\ninfo: bob@example.net\r\n"
    )
    owners = OwnerResolver(Settings(owner_map=str(tmp_path / "map"), owner_domain="example.org"))
    addresses = ["<ANN+x@Example.org>", "sales+eu@example.org", "ann", "info@example.org", "eve@example.com"]
    assert [*map(owners.get_owner, addresses)] == ["ann@example.org"] * 3 + [
        "bob@example.net",
        "eve@example.com",
    ]
    (tmp_path / "map").write_text("team")
    with pytest.raises(ConfigError, match="line 1"):
        OwnerResolver(Settings(owner_map=str(tmp_path / "map")))
