"""The rules that flag: DMARC with its exemption for forwarders, and impersonation."""

import base64
import json

import pytest
from ada_url import idna

from milter_nb.dataset.label_rules import Action, LabelRequest
from milter_nb.dataset.parsing import parse_mail
from milter_nb.dataset.writer import ExampleWriter, WriteRequest
from milter_nb.errors import ConfigError
from milter_nb.scoring.scorer import Scorer
from milter_nb.senders.reputation import REPUTATION_FILE, pack_reputation_keys, publish_reputation
from milter_nb.store.examples import open_store
from milter_nb.store.keys import compute_owner_id
from milter_nb.store.records import LabelPriority, LabelSource
from milter_nb.training.publishing import update_reputation_file
from tests.support.messages import KIM, LEE, add_delivery_headers, build_message
from tests.support.mx import run_mx
from tests.support.postfix import needs_postfix

FAILURE = "none spf=fail dmarc=fail policy=reject"
JANE = "Jane Miller <jane@example.org>"
LIST_FIELDS = ("List-Id: <talk.lists.example>", "List-Post: <mailto:talk@lists.example>")
AUTHORS = ("ann@one.example", "bob@two.example", "eva@three.example")


def build_stored(author, *fields, results="none", **route):
    """Return a stored message. `results` is the text after `dkim=` in its status."""
    return add_delivery_headers(build_message(author, *fields, spam=False), dkim=results, **route)


def build_signed(author, *fields, **route):
    domain = idna.encode(author.rpartition("@")[2].rstrip(">")).decode()
    return build_stored(author, *fields, results=f"aligned:{domain}", **route)


def build_forgery(*fields, results=FAILURE, **route):
    return build_stored("alerts@bank.example", *fields, results=results, **route)


def learn_ham(site, messages, user="", priority=LabelPriority.INFERRED, source=LabelSource.FOLDER):
    request = LabelRequest(Action.LEARN_HAM, compute_owner_id(user), priority, label_source=source)
    with open_store(site.db) as store:
        ExampleWriter(store, site.settings, None).write_requests(
            [WriteRequest("test", parse_mail(raw, is_owned=bool(user)), request) for raw in messages]
        )
        update_reputation_file(store)


def open_scorer(site):
    scorer = Scorer(site.settings)
    scorer.refresh()
    return scorer


def get_reason(site, raw, user=KIM):
    reason = open_scorer(site).score(raw, user).reason
    return None if reason == "untrained" else reason


def get_remarks(site, raw):
    return " ".join(open_scorer(site).explain(raw, KIM).remarks)


def test_only_a_failure_under_an_enforced_policy_is_flagged(site):
    assert get_reason(site, build_forgery()) == "dmarc"
    assert "p=reject" in get_remarks(site, build_forgery())
    assert get_reason(site, build_forgery(results="none dmarc=fail")) is None
    site.configure(allow=["bank.example 192.0.2.0/24"])
    assert get_reason(site, build_forgery()) == "allow"
    site.configure(allow=[], enforce_dmarc=False)
    assert get_reason(site, build_forgery()) is None
    assert "enforce_dmarc is false" in get_remarks(site, build_forgery())


@pytest.mark.parametrize("user", ["", LEE])
def test_a_list_is_exempt_by_network_name_or_signer_but_not_by_its_fields(site, user):
    route = {"results": "pass:lists.example", "name": "a.lists.example"}
    learn_ham(site, [build_stored(f"{name}@one.example", *LIST_FIELDS, **route) for name in "abc"], user)
    assert get_reason(site, build_forgery(client="192.0.2.99")) is None
    assert "list or forwarder" in get_remarks(site, build_forgery())
    assert get_reason(site, build_forgery(client="203.0.113.9", name="b.lists.example")) is None
    signed = FAILURE.replace("none", "pass:lists.example")
    assert get_reason(site, build_forgery(client="203.0.113.9", results=signed)) is None
    assert get_reason(site, build_forgery(*LIST_FIELDS, client="203.0.113.9")) == "dmarc"


def test_a_forwarder_is_learned_from_unsigned_mail_or_a_rewritten_envelope(site):
    learn_ham(site, map(build_stored, AUTHORS))
    assert get_reason(site, build_forgery()) is None
    for envelope, expected in ("bounce@bulk.example", "dmarc"), ("SRS0=ab=cd={}=a@alumni.example", None):
        for author in AUTHORS:
            domain = author.partition("@")[2]
            raw = build_stored(author, results=f"aligned:{domain} spf=pass", client="203.0.113.9")
            learn_ham(site, [f"Return-Path: <{envelope.format(domain)}>\n".encode() + raw])
        assert get_reason(site, build_forgery(client="203.0.113.9")) == expected


def test_a_provider_is_a_forwarder_once_it_has_forwarded_ham(site):
    envelope, route = b"Return-Path: <kim+caf_=kim=example.org@gmail.com>\n", {"name": "mail-a.google.com"}
    learn_ham(site, [envelope + build_stored(author, **route) for author in AUTHORS])
    assert get_reason(site, build_forgery(client="209.85.128.7", **route)) is None
    assert get_reason(site, build_forgery(name="mail.outlook.com")) == "dmarc"


@pytest.mark.parametrize(
    ("ham", "route"),
    [
        ([build_stored(f"{name}@shop.example", "List-Id: <news.shop.example>") for name in "abcd"], {}),
        ([*map(build_signed, AUTHORS)], {}),
        (
            [build_stored(each, "List-Unsubscribe: <https://bulk.example>", results="") for each in AUTHORS],
            {},
        ),
        ([build_stored(each, name="mail.google.com") for each in AUTHORS], {"name": "mail.google.com"}),
        ([build_forgery(*LIST_FIELDS) for _ in range(4)], {}),
        (
            [build_stored(each, name="ip-192-0-2-7.host.example") for each in AUTHORS],
            {"client": "203.0.113.9", "name": "vps.host.example"},
        ),
    ],
    ids=[
        "direct sender",
        "bulk mail service",
        "unchecked bulk mail",
        "provider",
        "undetected forgery",
        "hosting company",
    ],
)
def test_other_ham_exempts_no_forgery(site, ham, route):
    learn_ham(site, ham)
    assert get_reason(site, build_forgery(**route)) == "dmarc"


@pytest.mark.parametrize(("source", "expected"), [(LabelSource.MOVE, None), (LabelSource.REPORT, "dmarc")])
def test_one_rescued_post_exempts_its_list_but_a_report_does_not(site, source, expected):
    learn_ham(site, [build_stored(AUTHORS[0], *LIST_FIELDS)], LEE, LabelPriority.EXPLICIT, source)
    assert get_reason(site, build_forgery()) == expected


def test_a_reputation_file_from_an_earlier_release_is_rebuilt(site):
    learn_ham(site, map(build_stored, AUTHORS))
    with open_store(site.db) as store:
        publish_reputation(site.db, content := pack_reputation_keys([]))
        with store.begin_transaction():
            store.metadata.reputation_stamp = f"{store.metadata.examples_revision} {content[:8].hex()}"
        update_reputation_file(store)
    assert get_reason(site, build_forgery()) is None


@pytest.mark.parametrize(
    "author",
    [
        *("a@examp1e.org", "a@mail.exarnple.0rg", "a@exampIe.org", "a@ехаmple.org"),
        f"a@{idna.encode('exаmple.org').decode()}",
        "a@example.net, b@examp1e.org",
    ],
)
def test_a_lookalike_of_the_recipients_domain_is_flagged(site, author):
    raw = build_stored(author)
    assert get_reason(site, raw) == "impersonation"
    assert "is a look-alike of example.org" in get_remarks(site, raw)
    assert get_reason(site, raw, "kim@other.example") is None


@pytest.mark.parametrize(
    "domain",
    [
        "example.org",
        "EXAMPLE.ORG",
        "a.example.org",
        "examples.org",
        "exampie.org",
        "example.com",
        "xn--.org",
        "xn--a-.\udcff",
    ],
)
def test_a_neighbor_is_not_flagged(site, domain):
    raw = build_stored("a@DOMAIN").replace(b"DOMAIN", domain.encode(errors="surrogateescape"))
    assert get_reason(site, raw) is None


def test_only_trusted_delivery_fields_name_the_recipient(site):
    assert (
        get_reason(site, f"Delivered-To: {KIM}\n".encode() + build_stored("a@examp1e.org"), "")
        == "impersonation"
    )
    assert get_reason(site, build_stored("a@examp1e.org", f"Delivered-To: {KIM}"), "") is None


def test_a_stored_lookalike_of_an_alias_domain_scores_as_it_did_in_the_milter(site):
    raw = build_stored("a@a1ias.example", "To: info@alias.example")
    single = raw.replace(b"id 4A1B2C", b"id 4A1B2C\n\tfor <info@alias.example>; Sat, 9 Jan 2027")
    several = raw.replace(b"verdict=ham", b"verdict=spam reason=impersonation")
    assert [get_reason(site, each) for each in (single, several, raw)] == ["impersonation"] * 2 + [None]


def test_a_lookalike_of_a_regular_sender_is_flagged_unless_it_is_known_too(site):
    lookalike = build_signed("a@c1tybank.example")
    learn_ham(site, [build_stored("a@citybank.example") for _ in range(3)])
    first_message = build_signed("a@citybank.example")
    for user in "", KIM, LEE:
        learn_ham(site, [first_message], user)
    assert get_reason(site, lookalike) is None
    learn_ham(site, [build_signed("a@mail.citybank.example") for _ in range(2)])
    assert get_reason(site, lookalike) == "impersonation"
    assert get_reason(site, build_stored("a@citybank.example")) is None
    assert b"citybank" not in (site.db / REPUTATION_FILE).read_bytes()
    learn_ham(site, [lookalike], LEE)
    assert get_reason(site, lookalike) == "impersonation"
    learn_ham(site, [build_signed("a@c1tybank.example")], LEE, LabelPriority.EXPLICIT, LabelSource.MOVE)
    assert get_reason(site, lookalike) is None


def test_a_protected_domain_needs_authentication_from_public_clients(site):
    site.configure(protected_domains=["Bank.example", "c0rp.example", "corp.example", "bücher.example"])
    for raw in (
        build_stored("a@mail.bank.example"),
        build_stored("a@bank.example", results="none spf=temperror dmarc=none"),
        build_stored("a@bank.example", results=" spf=pass dmarc=none"),
        build_stored("a@bank.example, b@other.example", results=" spf=pass"),
        build_stored("a@xn--bcher-kva.example"),
        build_stored("a@bank.example, b@other.example", results="aligned:bank.example"),
        build_signed("a@bаnk.example"),
    ):
        assert get_reason(site, raw) == "impersonation"
    for raw in (
        build_signed("a@bank.example"),
        build_signed("a@c0rp.example"),
        build_stored("a@bank.example", results="none spf=pass spf_domain=bank.example"),
        build_stored("a@bank.example", results="none spf=temperror unverified=dns"),
        build_stored("a@bank.example", results="pass:bulk.example spf=pass dmarc=none unverified=dns"),
        build_stored("a@bank.example", results=""),
        build_stored("a@bank.example", client="10.0.0.5"),
        build_stored("a@bank.example").replace(b"ESMTP", b"ESMTPSA"),
        build_stored("a@mybank.example"),
    ):
        assert get_reason(site, raw) is None


@pytest.mark.parametrize(
    "name",
    [
        *("Jane Miller", '"MILLER, Jane"', '"Dr. Jane A. Miller (CEO)"', "JaneMiller", "Jane MiIIer"),
        *("Jаne Мillеr", "Ja\u200bne Míller", "𝐉𝐚𝐧𝐞 Ｍiller", "\u202erelliM enaJ", '"jane@example.org"'),
        *("Jane Miller via Mail", "ПЕТРОВ ИВАН", "payroll"),
        f"=?utf-16?b?{base64.b64encode('Jane Miller'.encode('utf-16')).decode()}?=",
        "=?iso-8859-1?q?Jane_M?= =?utf-8?q?iller?=",
    ],
)
def test_a_protected_name_with_another_address_is_flagged(site, name):
    site.configure(protected_names=[JANE, "Иван Петров <ivan@example.org>", "Payroll <pay@example.org>"])
    assert get_reason(site, build_signed(f"{name} <ceo@free.example>")) == "impersonation"


def test_a_protected_name_passes_with_its_addresses_and_other_names_pass(site):
    site.configure(protected_names=[JANE, "Miller, Jane <jm@home.example>", "Payroll <pay@example.org>"])
    for author in (
        *(JANE, "Jane Miller <JM+x@home.example>", "Janet Miller <a@free.example>"),
        *("Jane Millerson <a@free.example>", "jane.miller@free.example", "Payroll News <a@free.example>"),
    ):
        assert get_reason(site, build_stored(author)) is None
    assert get_reason(site, build_stored("Jane Miller <crm@example.org>", client="10.0.0.5")) is None
    for raw in (
        build_stored("Jane Miller <a@free.example>", client="10.0.0.5"),
        build_stored("a@free.example (Jane Miller)"),
        build_stored(JANE, results="none dmarc=fail"),
    ):
        assert get_reason(site, raw) == "impersonation"
        assert '"Jane Miller" is in protected_names' in get_remarks(site, raw)


def test_a_known_list_may_rewrite_from_with_a_protected_name(site):
    site.configure(protected_names=[JANE])

    def build_post(name):
        return build_signed(f"{name} via Talk <talk@lists.example>", *LIST_FIELDS)

    assert get_reason(site, build_post("Jane Miller")) == "impersonation"
    learn_ham(site, map(build_post, ("Ann", "Bob", "Eva")))
    assert get_reason(site, build_post("Jane Miller")) is None
    assert get_reason(site, build_stored("Jane Miller <a@free.example>", *LIST_FIELDS)) == "impersonation"


@pytest.mark.parametrize(
    ("setting", "entry"),
    [
        *(("protected_names", each) for each in ("Jane", "jane@example.org", "- <a@example.org>", "A <a@b>")),
        ("protected_names", "aa bb cc dd ee ff gg <a@example.org>"),
        *(("protected_domains", each) for each in ("co.uk", "jane@example.org", "a.org, b.org", "org")),
    ],
)
def test_an_invalid_entry_is_named(site, setting, entry):
    site.configure(**{setting: [entry]})
    with pytest.raises(ConfigError, match=f"the {setting} entry '{entry}'"):
        Scorer(site.settings)


@needs_postfix
def test_impersonation_through_postfix(trained):
    trained.configure(protected_names=[JANE])
    regular = trained.write_folder(build_signed("a@globalbank.example") for _ in range(3))
    trained.train("--ham", regular)
    with run_mx(trained) as mx:
        for author in "a@examp1e.org", "a@gl0balbank.example", '"Miller, Jane" <a@free.example>':
            assert mx.get_reason(build_message(author, spam=False)) == "impersonation"
        for author in "a@examples.org", "a@globalbank.example", JANE:
            assert mx.get_reason(build_message(author, spam=False)) == "ham"
    path = trained.write_file(build_stored("a@gl0balbank.example"))
    explained = json.loads(trained.run("explain", "--json", path).stdout)
    assert (explained["verdict"], explained["reason"]) == ("spam", "impersonation")
