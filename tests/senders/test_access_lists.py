"""The `allow` and `block` settings, which apply even without a trained model."""

import pytest

from milter_nb.auth.domains import get_dns_domain
from milter_nb.config import Settings
from milter_nb.errors import ConfigError
from milter_nb.message.reader import GTUBE
from milter_nb.scoring.scorer import Scorer
from tests.support.messages import add_delivery_headers, add_dkim_pass, build_message
from tests.support.reading import read_message

BOSS = "The Boss <Boss@Partner.Example.com>"


@pytest.fixture
def create_scorer(tmp_path):
    return lambda allow=(), block=(): Scorer(Settings(db=str(tmp_path), allow=(*allow,), block=(*block,)))


@pytest.mark.parametrize(
    "entry",
    [
        "boss@partner.example.com",
        " BOSS@partner.example.COM ",
        "<boss@partner.example.com>",
        '"Boss, The" <boss@partner.example.com>',
        "The Boss <boss@partner.example.com>",
        "mailto:boss@partner.example.com",
        "partner.example.com",
        "example.com.",
        "@example.com",
        "*@example.com",
        ".example.com",
        "*.example.com",
        "*@*.example.com",
        "example.com,",
    ],
)
def test_an_entry_may_use_any_common_syntax(create_scorer, entry):
    assert create_scorer(allow=[entry]).score(add_dkim_pass(build_message(BOSS)))[::2] == ("ham", "allow")
    assert create_scorer(block=[entry]).score(add_delivery_headers(build_message(BOSS)))[::2] == (
        "spam",
        "block",
    )


@pytest.mark.parametrize(
    ("entry", "author", "matches"),
    [
        ("example.com", "a@notexample.com", False),
        ("example.com", "a@example.com.example.net", False),
        ("partner.example.com", "a@example.com", False),
        ("boss@example.com", "boss@sub.example.com", False),
        ("boss@example.com", '"boss@example.com" <other@example.net>', False),
        ("boss@example.com", "other@example.net (boss@example.com)", False),
        ("boss@example.com", "boss+trip@example.com", True),
        ("boss+trip@example.com", "boss@example.com", False),
        ("Bücher.example", "a@xn--bcher-kva.example", True),
        ("xn--bcher-kva.example", "a@BÜCHER.example", True),
        ("straße.example", "a@strasse.example", False),
        ("strasse.example", "a@straße.example", False),
        ("Straße.example", "a@xn--strae-oqa.example", True),
        ("a@example.ΟΔΟΣ", "a@example.οδοσ", True),
        ("a@example.οδος", "a@example.οδοσ", False),
    ],
)
def test_an_entry_matches_only_its_address_or_domain(create_scorer, entry, author, matches):
    raw = add_delivery_headers(
        build_message(author), dkim=f"aligned:{get_dns_domain(read_message(build_message(author)).author)}"
    )
    assert (create_scorer(allow=[entry]).score(raw).reason == "allow") == matches
    assert (create_scorer(block=[entry]).score(raw).reason == "block") == matches


@pytest.mark.parametrize(
    ("entry", "remedy"),
    [
        ("boss", "is no address or domain"),
        ("  ", "is no address or domain"),
        ("boss@", "is no address or domain"),
        ("a@b@example.com", "is no address or domain"),
        ("https://example.com/", "is no address or domain"),
        ("*", "wildcard"),
        ("news*@example.com", "wildcard"),
        ("192.0.2.0/24", "Put an address or a domain first"),
        ("2001:db8::1", "Put an address or a domain first"),
        ("a@example.com, b@example.com", "an entry of its own"),
        ("example.com 192.0.2.300", "no network"),
        ("example.com 0.0.0.0/0", "so wide"),
    ],
)
@pytest.mark.parametrize("setting", ["allow", "block"])
def test_an_invalid_entry_is_reported_with_its_remedy(create_scorer, setting, entry, remedy):
    with pytest.raises(ConfigError, match=remedy) as error:
        create_scorer(**{setting: ["example.net", entry]})
    assert f"the {setting} entry {entry!r}" in str(error.value)


@pytest.mark.parametrize("suffix", ["uk", ".uk", "co.uk"])
def test_a_public_suffix_may_be_blocked_but_not_allowed(create_scorer, suffix):
    assert create_scorer(block=[suffix]).score(build_message("a@example.co.uk")).reason == "block"
    with pytest.raises(ConfigError, match="anyone can register"):
        create_scorer(allow=[suffix])


@pytest.mark.parametrize(
    ("network", "client"),
    [
        ("192.0.2.7", "192.0.2.7"),
        ("from 192.0.2.1/24", "192.0.2.7"),
        ("[198.51.100.0/24], [192.0.2.0/24]", "192.0.2.7"),
        ("2001:DB8:5::/48", "IPv6:2001:db8:5::1"),
    ],
)
def test_a_network_applies_only_to_its_own_entry_and_only_at_the_trusted_hop(create_scorer, network, client):
    entry = f"example.com {network}"
    allow_scorer, block_scorer = create_scorer(allow=[entry, "example.net"]), create_scorer(block=[entry])
    genuine = add_delivery_headers(build_message(BOSS), client)
    assert (allow_scorer.score(genuine).reason, block_scorer.score(genuine).reason) == ("allow", "block")
    assert allow_scorer.score(add_dkim_pass(build_message(BOSS), client="203.0.113.9")).reason == "allow"
    for raw in (
        add_delivery_headers(genuine, "203.0.113.9"),
        add_delivery_headers(build_message("a@example.net"), client),
    ):
        assert allow_scorer.score(raw).name == block_scorer.score(raw).name == "unscored"


@pytest.mark.parametrize(
    "raw",
    [
        add_delivery_headers(build_message(BOSS)),
        add_delivery_headers(build_message(BOSS), dkim="pass:example.net"),
        add_delivery_headers(add_dkim_pass(build_message(BOSS))),
        add_dkim_pass(build_message(f"{BOSS}, other@example.net")),
        add_dkim_pass(build_message(BOSS, "FROM: other@example.net")),
        build_message(BOSS),
    ],
    ids=["unsigned", "other signer", "forged status", "two addresses", "two fields", "no route"],
)
def test_a_forged_sender_is_not_allowed_and_the_reason_is_explained(create_scorer, raw):
    explanation = create_scorer(allow=["example.com"]).explain(raw)
    assert explanation.verdict.name == "unscored"
    [remark] = explanation.remarks
    assert '"example.com" matches, but the sender is not vouched for' in remark


def test_a_long_address_is_not_truncated_to_an_allowed_domain(create_scorer):
    allow_scorer = create_scorer(allow=["example.com"])
    for length in range(290, 330):
        raw = add_dkim_pass(build_message("x" * length + "@example.com.example.net"))
        assert allow_scorer.score(raw).name == "unscored"


def test_the_suggested_allow_entry_applies(create_scorer):
    raw = add_delivery_headers(build_message(BOSS))
    [remark] = create_scorer(allow=["example.com"]).explain(raw).remarks
    corrected = create_scorer(allow=[remark.split("`")[1].strip('"')]).explain(raw)
    assert (corrected.verdict.reason, corrected.remarks) == ("allow", [])
    [remark] = (
        create_scorer(allow=["example.com"])
        .explain(add_delivery_headers(build_message(BOSS), name="a.google.com"))
        .remarks
    )
    assert "`" not in remark


@pytest.mark.parametrize(
    "raw",
    [
        build_message(f"other@example.net, {BOSS}"),
        build_message("other@example.net", f"FROM: {BOSS}"),
        build_message('"' + "long name\n " * 300 + '" <boss@example.com>'),
        build_message('"boss"@example.com.'),
    ],
    ids=["two addresses", "two fields", "long name", "quoted"],
)
def test_a_blocked_address_is_found_in_an_unusual_from_field(create_scorer, raw):
    assert create_scorer(block=["example.com"]).score(raw).reason == "block"


def test_gtube_overrides_block_and_block_overrides_allow(create_scorer):
    both = create_scorer(allow=["boss@partner.example.com"], block=["example.com"])
    assert both.score(add_dkim_pass(build_message(BOSS))).reason == "block"
    assert "block comes first" in both.explain(add_dkim_pass(build_message(BOSS))).remarks[0]
    assert both.score(add_dkim_pass(f"From: {BOSS}\n\n".encode() + GTUBE)).reason == "gtube"


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("spam", [False, True])
@pytest.mark.parametrize("setting", ["allow", "block"])
def test_the_score_agrees_with_the_decision_and_equals_the_sum_of_weights(request, is_trained, spam, setting):
    site = request.getfixturevalue("trained" if is_trained else "site")
    site.configure(**{setting: ["example.com"]})
    scorer = Scorer(site.settings)
    scorer.refresh()
    explanation = scorer.explain(add_dkim_pass(build_message(BOSS, spam=spam)))
    verdict = explanation.verdict
    assert verdict.reason == setting
    assert verdict.probability >= 0.99 if setting == "block" else verdict.probability < 0.5
    assert explanation.bias + sum(explanation.weights.values()) == pytest.approx(verdict.score)
    assert explanation.bias + sum(cause.weight for cause in explanation.causes) == pytest.approx(
        verdict.score
    )


@pytest.mark.parametrize(
    "author",
    [
        "Joe Doe joe@example.com",
        '"Joe <joe@example.com>',
        "(Joe <joe@example.com>",
        "Friends: joe@example.com;",
        "joe @ example.com",
        "joe(c)@example.com",
        "Joe <(a)joe(b)@(c)example(d).(e)com(f)>",
        "joe(a (nested) \\) b)@example.com",
        "joe(" + "long\n " * 600 + ")@example.com",
        '"j\\oe"@example.com',
        '"joe+news"@example.com',
        '"joe" @ example . com',
        "<@relay.example:joe@example.com>",
        "other@example.net, joe(c)@example.com",
        "other@example.net, Joe Q. joe@example.com",
        'other@example.net, "Joe <joe@example.com>',
    ],
    ids=lambda author: author[:50],
)
def test_a_blocked_address_is_found_in_a_malformed_from_field(create_scorer, author):
    assert (
        create_scorer(block=["joe@example.com"]).score(add_delivery_headers(build_message(author))).reason
        == "block"
    )
