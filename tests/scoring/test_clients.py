"""The first day of a site: the base model, the route that enables it, and what the commands say."""

import json
import subprocess
import sys
from random import Random

import pytest

from milter_nb.doctor.local import check_training
from tests.support.noisy_mail import generate_deliveries

SPAM = generate_deliveries(True, 60, seed=2)
# From correctly configured servers and without a Reply-To at another domain,
# so that only the route can cause a false positive.
HAM = [
    each.replace_connection(name=each.connection.helo, has_tls=True)
    for each in generate_deliveries(False, 120, seed=2)
    if b"Reply-To: " not in each.content.replace(b"In-Reply-To", b"")
]
OBVIOUS_SPAM = [
    each.replace_connection(name="unknown", has_tls=False) for each in SPAM if b"Reply-To" in each.content
]
FETCHMAIL_FIELD = (
    b"Received: from pop.provider.example [2001:db8::110]\n\tby mx.example.org with POP3 (fetchmail-6.4.37)\n"
)


def fetch_by_pop3(delivery):
    relayed = delivery.relay_through("localhost", "::1")
    return relayed._replace(content=FETCHMAIL_FIELD + relayed.content)


ROUTES = {
    "no STARTTLS": lambda delivery: delivery.replace_connection(has_tls=False),
    "no name look-up": lambda delivery: delivery.replace_connection(name="unknown"),
    "neither": lambda delivery: delivery.replace_connection(name="unknown", has_tls=False),
    "public gateway": lambda delivery: delivery.relay_through("gateway.example.net", "2001:db8::1"),
    "private gateway": lambda delivery: delivery.relay_through("gateway.example.net", "fd00::1"),
    "fetchmail": fetch_by_pop3,
}
# The expected `flagging` in status, and text that status and doctor must both print.
EXPECTED_REPORTS = {
    "no STARTTLS": ("base_model", "smtpd_tls_security_level"),
    "no name look-up": ("base_model", "smtpd_peername_lookup"),
    "neither": ("nothing", "needs TLS or client names"),
    "public gateway": ("nothing", "gateway or forwarder"),
    "private gateway": ("nothing", "gateway or fetchmail"),
    "fetchmail": ("nothing", "gateway or fetchmail"),
}


@pytest.fixture(autouse=True)
def _use_one_worker(site):
    """Another worker would see a change of route up to a second later."""
    site.configure(workers=1)


def count_flagged(milter, deliveries):
    return sum(delivery.send_to_milter(milter)["X-Spam-Flag"] == "YES" for delivery in deliveries)


def read_status_text(site):
    return " ".join(site.run("status").stdout.split())


def list_faults(site):
    return [finding for finding in check_training(site.settings) if finding.level == "FAULT"]


def test_spam_is_flagged_once_the_route_is_known(site):
    with site.run_milter() as milter:
        for delivery in HAM[:14] + OBVIOUS_SPAM[:5]:
            assert "verdict=unscored reason=untrained" in delivery.send_to_milter(milter)["X-Spam-Status"]
        assert "Nothing is flagged yet" in read_status_text(site)
        assert (site.get_status()["deliveries"], list_faults(site)) == (19, [])
        headers = OBVIOUS_SPAM[0].send_to_milter(milter)
        assert headers["X-Spam-Flag"] == "YES"
        assert "reason=untrained" in milter.tag_message(OBVIOUS_SPAM[0].content)["X-Spam-Status"]
    assert "Nothing is flagged" not in read_status_text(site)
    expected = {"flagging": "base_model", "uses_tls": True, "uses_client_names": True, "gateway": False}
    assert site.get_status().items() >= (expected | {"spam_needed": 20, "ham_needed": 50}).items()
    assert list_faults(site) == []

    path = site.write_file(OBVIOUS_SPAM[0].stored)
    explanation = json.loads(site.run("explain", "--json", path).stdout)
    weights = {each["feature"]: each["weight"] for each in explanation["features"]}
    scores = [
        site.score_paths(path)[0]["score"],
        explanation["score"],
        explanation["bias"] + sum(weights.values()),
    ]
    assert scores == pytest.approx([float(headers["X-Spam-Score"])] * 3, abs=1e-3)
    assert min(weights["connection without TLS"], weights["client has no verified name"]) > 0


@pytest.mark.parametrize("ham_count", [0, 100])
@pytest.mark.parametrize("route", ROUTES)
def test_no_ham_is_flagged_on_a_route_that_hides_evidence(site, route, ham_count):
    apply_route = ROUTES[route]
    if ham_count:
        examples = [apply_route(delivery).stored for delivery in generate_deliveries(False, ham_count)]
        site.train("--ham", site.write_folder(examples))
    with site.run_milter() as milter:
        assert count_flagged(milter, map(apply_route, HAM)) == 0
        spam_count = count_flagged(milter, map(apply_route, SPAM))
    text, findings = read_status_text(site), [*check_training(site.settings)]
    assert not (spam_count and "Nothing is flagged" in text)
    if not ham_count:
        flagging, expected_text = EXPECTED_REPORTS[route]
        assert site.get_status()["flagging"] == flagging
        assert expected_text in text
        assert any(expected_text in finding.text + finding.remedy for finding in findings)
        assert bool(list_faults(site)) == (flagging == "nothing")


@pytest.mark.parametrize("route", ["no STARTTLS", "no name look-up", "neither"])
def test_no_ham_is_flagged_if_the_examples_came_by_another_route(site, route):
    site.train("--ham", site.write_folder(each.stored for each in generate_deliveries(False, 100)))
    with site.run_milter() as milter:
        assert count_flagged(milter, map(ROUTES[route], HAM)) == 0


@pytest.mark.parametrize("ham_count", [0, 100])
def test_ham_from_a_backup_mx_is_not_flagged(site, ham_count):
    if ham_count:
        site.train("--ham", site.write_folder(each.stored for each in generate_deliveries(False, ham_count)))
    relayed = [delivery.relay_through("mx2.example.net", "2001:db8::2") for delivery in SPAM[:10] + HAM]
    with site.run_milter() as milter:
        count_flagged(milter, HAM[:30] + relayed[:10])
        assert count_flagged(milter, relayed[10:]) == 0
        assert count_flagged(milter, OBVIOUS_SPAM[:1]) == 1


@pytest.mark.parametrize("content", [b"\1" * 7, b"\xff" * 30_001, Random(0).randbytes(24_576)], ids=len)
def test_a_corrupt_clients_file_causes_no_error_or_false_positive(site, content):
    site.settings.live_directory.mkdir(parents=True)
    (site.settings.live_directory / "clients").write_bytes(content)
    with site.run_milter() as milter:
        assert count_flagged(milter, HAM) == 0
        assert "error" not in milter.read_log()
    site.get_status()


def test_an_unwritable_clients_file_is_reported_and_mail_passes(site):
    (site.settings.live_directory / "clients").mkdir(parents=True)  # Not even root can write it.
    with site.run_milter() as milter:
        for delivery in HAM[:25] + OBVIOUS_SPAM:
            assert "reason=untrained" in delivery.send_to_milter(milter)["X-Spam-Status"]
    assert site.get_status()["flagging"] is None
    assert "cannot be read" in read_status_text(site)


def test_score_warns_once_if_the_clients_file_is_unreadable(site):
    (site.settings.live_directory / "clients").mkdir(parents=True)
    result = site.run("score", site.write_folder(delivery.stored for delivery in HAM[:3]))
    assert result.stderr.count("live/clients") == 1


def test_min_lessons_disables_the_base_model(site):
    site.configure(min_lessons=30)
    with site.run_milter() as milter:
        assert count_flagged(milter, HAM[:30] + OBVIOUS_SPAM) == 0
    assert "Nothing is flagged yet" in read_status_text(site)
    assert len(list_faults(site)) == 1


def test_status_imports_neither_numpy_nor_numba(trained):
    command = [sys.executable, "-X", "importtime", "-m", "milter_nb", "status", "--config", trained.config]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "milter_nb.stats" in imports
    assert "numpy" not in imports
    assert "numba" not in imports
