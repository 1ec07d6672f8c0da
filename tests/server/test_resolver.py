"""DNS lookups against a local name server."""

import select
import threading
import time
from types import SimpleNamespace

import pytest

from milter_nb.auth.dkim import DkimVerifier
from milter_nb.config import Settings
from milter_nb.doctor.services import check_resolver
from milter_nb.errors import ConfigError
from milter_nb.server import resolver as resolver_module
from milter_nb.server.resolver import Resolver, parse_nameserver
from tests.support.dns import run_dns_server
from tests.support.reading import read_header
from tests.support.signing import Signer


@pytest.fixture
def server():
    with run_dns_server({"a.example": b"p=a", "b.example": b"p=b"}) as server:
        yield server


@pytest.fixture
def resolver(server):
    return Resolver((server.address,))


@pytest.fixture
def short_deadline(monkeypatch):
    monkeypatch.setattr(resolver_module, "DEADLINE_SECONDS", 0.6)


def wait_for_results(resolver, count=1):
    finished = []
    while len(finished) < count:
        assert select.select([resolver], [], [], 20)[0]
        finished += resolver.pop_results()
    return finished


def start_lookup(resolver, name, request):
    resolver.start_lookup([(name, "DKIM")], request, time.monotonic() + 20)


def join_answers(answers):
    return {
        name: None if answer.records is None else b"".join(answer.records)
        for (name, _), answer in answers.items()
    }


def look_up_records(resolver, *names):
    for name in names:
        start_lookup(resolver, name, name)
    return {name: join_answers(answers)[name] for name, answers in wait_for_results(resolver, len(names))}


def get_cached_records(resolver, names):
    answers = {(name, "DKIM"): resolver.get_cached_answer((name, "DKIM")) for name in names}
    return join_answers(answers) if all(answers.values()) else None


def test_every_kind_of_response_is_returned_and_cached(server, resolver):
    server.records |= {"empty.example": [], "big.example": b"p" * 5000}
    server.failing.add("failing.example")
    expected = {"a.example": b"p=a", "empty.example": b"", "absent.example": b""}
    expected |= {"big.example": None, "failing.example": None, "bad..example": None}
    assert get_cached_records(resolver, ["a.example"]) is None
    assert look_up_records(resolver, *expected) == get_cached_records(resolver, list(expected)) == expected
    assert look_up_records(resolver, *expected) == expected
    assert len(server.queries) == 5
    assert get_cached_records(resolver, ["a.example", "b.example"]) is None
    assert (select.select([resolver], [], [], 0)[0], resolver.pop_results()) == ([], [])


def test_records_of_each_type_are_extracted(server, resolver):
    server.records |= {
        "a.example": [b"verification=1", b"v=spf1 -all"],
        ("a.example", "MX"): ["20 b.example.", "10 c.example."],
        ("a.example", "AAAA"): ["2001:db8:0::1"],
        ("a.example", "PTR"): ["d.example."],
    }
    expected = {
        "TXT": (b"v=spf1 -all",),
        "MX": (b"c.example", b"b.example"),
        "AAAA": (b"2001:db8::1",),
        "PTR": (b"d.example",),
        "A": (),
    }
    for record_type, records in expected.items():
        resolver.start_lookup([query := ("a.example", record_type)], None, time.monotonic() + 20)
        assert wait_for_results(resolver)[0][1][query].records == records


def test_a_key_in_several_strings_verifies_mail(server, resolver):
    signer = Signer("example.org", bits=2048)
    server.records |= signer.keys
    raw = signer.sign(b"From: ada@example.org\n\nHello\n")
    mail = DkimVerifier(raw, read_header(raw))
    assert mail.compute_result(look_up_records(resolver, *mail.key_names)) == "aligned:example.org"


def test_answers_and_failures_expire(server, resolver, monkeypatch):
    monkeypatch.setattr(resolver_module, "FAILED_TTL_SECONDS", 0)
    server.ttl, server.failing = 0, {"b.example"}
    assert look_up_records(resolver, "a.example", "b.example") == {"a.example": b"p=a", "b.example": None}
    server.records["a.example"], server.failing = b"p=new", set()
    assert look_up_records(resolver, "a.example", "b.example") == {"a.example": b"p=new", "b.example": b"p=b"}


def test_the_cache_evicts_its_oldest_entry(resolver, monkeypatch):
    monkeypatch.setattr(resolver_module, "MAX_CACHED", 1)
    look_up_records(resolver, "a.example")
    look_up_records(resolver, "b.example")
    assert (get_cached_records(resolver, ["a.example"]), get_cached_records(resolver, ["b.example"])) == (
        None,
        {"b.example": b"p=b"},
    )


@pytest.mark.usefixtures("short_deadline")
def test_an_unanswered_name_is_looked_up_once_and_delays_no_other(server, resolver):
    server.ignored.add("a.example")
    start_lookup(resolver, "a.example", 1)
    resolver.start_lookup([("a.example", "DKIM"), ("b.example", "DKIM")], 2, time.monotonic() + 20)
    resolver.start_lookup([("a.example", "DKIM")], "expired", time.monotonic())
    *first, last = [(request, join_answers(answers)) for request, answers in wait_for_results(resolver, 3)]
    assert dict(first) == {2: {"b.example": b"p=b"}, "expired": {}}
    assert last == (1, {"a.example": None})
    assert server.queries.count("a.example") <= 2, "one query and its retry"
    assert server.queries.count("b.example") == 1


@pytest.mark.usefixtures("short_deadline")
def test_a_lookup_over_the_in_flight_limit_fails_immediately_and_is_not_cached(server, resolver, monkeypatch):
    monkeypatch.setattr(resolver_module, "MAX_IN_FLIGHT", 1)
    server.ignored.add("a.example")
    start_lookup(resolver, "a.example", 1)
    start_lookup(resolver, "b.example", 2)
    results = [(request, join_answers(answers)) for request, answers in wait_for_results(resolver, 2)]
    assert results == [(2, {"b.example": None}), (1, {"a.example": None})]
    assert look_up_records(resolver, "b.example") == {"b.example": b"p=b"}


def test_a_lookup_fails_over_to_the_second_server(server):
    with run_dns_server(dead=True) as dead:
        assert look_up_records(Resolver((dead.address, server.address)), "a.example") == {"a.example": b"p=a"}
        assert dead.queries == ["a.example"]


def test_a_lost_packet_is_retried_with_one_server(server, resolver):
    server.drop_count = 1
    assert look_up_records(resolver, "a.example") == {"a.example": b"p=a"}
    assert server.queries == ["a.example"] * 2


@pytest.mark.parametrize(
    "other", [b"v=DMARC1; p=none", b"v=spf1 exp=x.example", b"v=DKIM1; p=", b"p=" * 2500], ids=range(4)
)
def test_the_key_is_chosen_among_other_records(server, resolver, other):
    key = Signer("example.org").record
    names = [f"n{index}.example" for index in range(16)]  # The server shuffles the records of each answer.
    server.records |= {name: [other, key] for name in names}
    assert look_up_records(resolver, *names) == dict.fromkeys(names, key)


@pytest.mark.parametrize("name", ["absent.example", "empty.example"])
@pytest.mark.parametrize(
    ("negative_ttl", "expected_ttl"), [(60, 60), (900, 900), (86_400, 3600), (None, 300)]
)
def test_an_absent_record_is_cached_for_the_negative_ttl(
    server, resolver, monkeypatch, name, negative_ttl, expected_ttl
):
    server.records["empty.example"], server.negative_ttl = [], negative_ttl
    now = time.monotonic()
    monkeypatch.setattr(resolver_module, "time", SimpleNamespace(monotonic=lambda: now))
    assert look_up_records(resolver, name) == {name: b""}
    now += expected_ttl - 1
    assert get_cached_records(resolver, [name]) == {name: b""}
    now += 2
    assert get_cached_records(resolver, [name]) is None


@pytest.mark.parametrize("content", [None, "", "search example.org\n", "nameserver not-an-address\n"])
def test_an_unusable_resolv_conf_is_logged_once_and_reported_by_doctor(monkeypatch, tmp_path, content):
    path, log_lines = tmp_path / "resolv.conf", []
    if content is not None:
        path.write_text(content)
    monkeypatch.setattr(resolver_module, "RESOLV_CONF", str(path))
    monkeypatch.setattr(resolver_module, "log", log_lines.append)
    resolver = Resolver(())
    assert (
        look_up_records(resolver, "a.example")
        == look_up_records(resolver, "a.example")
        == {"a.example": None}
    )
    [line] = log_lines
    assert f"{path} gives no usable name server" in line
    with pytest.raises(ConfigError, match="Add a nameserver line"):
        list(check_resolver(Settings()))
    assert list(check_resolver(Settings(dkim=False))) == []


@pytest.mark.usefixtures("short_deadline")
@pytest.mark.parametrize(("is_dead", "level"), [(False, "ok"), (True, "warning")])
def test_doctor_queries_the_name_server(server, is_dead, level):
    server.dead = is_dead
    assert [finding.level for finding in check_resolver(Settings(nameservers=(server.address,)))] == [level]


def test_lookups_fail_until_the_helper_thread_can_start(resolver, monkeypatch):
    def fail_to_start(_thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", fail_to_start)
        assert look_up_records(resolver, "a.example") == {"a.example": None}
    assert look_up_records(resolver, "a.example") == {"a.example": b"p=a"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [("127.0.0.1", ("127.0.0.1", 53)), ("::1", ("::1", 53)), ("[::1]:5353", ("::1", 5353))],
)
def test_nameserver_formats_are_parsed(text, expected):
    assert parse_nameserver(text) == expected


@pytest.mark.parametrize("text", ["localhost", "127.0.0.1:0", "127.0.0.1:65536", "127.0.0.1:x", ":53", ""])
def test_an_invalid_nameserver_is_rejected(text):
    with pytest.raises(ConfigError, match="not an IP address"):
        parse_nameserver(text)
