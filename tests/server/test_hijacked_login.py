"""A login that sends spam in bulk, through a real Postfix."""

import re
import subprocess
from pathlib import Path

import pytest

from milter_nb.samples import generate_sample_mail
from tests.server.test_metrics import scrape_metrics
from tests.support.doctor import list_problems
from tests.support.messages import KIM, LEE, build_message
from tests.support.mx import run_mx
from tests.support.postfix import POSTFIX, needs_postfix
from tests.support.waiting import find_free_port

pytestmark = needs_postfix

BOB = "bob@example.net"


def send_in_bulk(mx, messages, recipient_count=50):
    for number, raw in enumerate(messages):
        mx.submit_message(raw, [f"r{number}-{index}@example.net" for index in range(recipient_count)])


def count_held_messages(mx):
    command = [Path(POSTFIX).with_name("postqueue"), "-c", mx.postfix.config_dir, "-j"]
    return subprocess.check_output(command, text=True).count('"queue_name": "hold"')


def list_hijack_findings(mx):
    arguments = "--listen", mx.address, "--postfix-config", mx.postfix.config_dir
    result = subprocess.run(mx.site.build_command("milter-nb", "doctor", *arguments), capture_output=True)
    return [each for each in list_problems(result.stdout.decode()) if "probably hijacked" in each]


def earns_reply(mx, message_id, login=KIM, spam=False):
    mx.submit_message(build_message(login, f"Message-ID: <{message_id}>", spam=spam), BOB, login, login)
    return mx.get_reason(build_message(BOB, f"In-Reply-To: <{message_id}>"), login) == "reply"


def test_a_hijacked_login_is_reported_and_earns_nothing_until_it_is_reset(trained):
    port = find_free_port()
    trained.configure(metrics_listen=f"127.0.0.1:{port}")
    with run_mx(trained) as mx:
        assert scrape_metrics(port)["hijacked_logins"] == 0
        send_in_bulk(mx, generate_sample_mail(True, 60, seed=1))
        [warning] = re.findall("warning: .*", mx.milter.read_log())
        assert f"the login {KIM} is sending spam in bulk" in warning
        assert (scrape_metrics(port)["hijacked_logins"], count_held_messages(mx)) == (1, 0)
        assert not earns_reply(mx, "1@example.org")
        assert earns_reply(mx, "2@example.org", LEE)
        [finding] = list_hijack_findings(mx)
        assert finding.startswith(f"FAULT The login {KIM} has sent spam in bulk")
        subprocess.run(re.search(r"rm \S+burst-\w+", finding)[0], shell=True, check=True)
        assert (scrape_metrics(port)["hijacked_logins"], list_hijack_findings(mx)) == (0, [])
        assert earns_reply(mx, "3@example.org")


def test_hold_outgoing_holds_only_that_login_and_survives_a_restart(trained):
    trained.configure(hold_outgoing=True)
    with run_mx(trained) as mx:
        send_in_bulk(mx, generate_sample_mail(True, 60, seed=1))
        assert 40 <= count_held_messages(mx) <= 51
    with run_mx(trained) as mx:
        mx.submit_message(build_message(LEE, spam=False), BOB, LEE, LEE)
        mx.get_reason(build_message(BOB))
        assert count_held_messages(mx) == 0
        mx.submit_message(build_message(KIM, spam=False), BOB, KIM.upper())
        assert count_held_messages(mx) == 1
        assert "warning" not in mx.milter.read_log()


@pytest.mark.parametrize("model", ["fused", "multinomial"])
def test_a_newsletter_and_a_few_notes_that_score_as_spam_are_not_held(trained, model):
    trained.configure(model=model)
    trained.train()
    trained.configure(hold_outgoing=True, spam_threshold=0.001 if model == "fused" else 0.99)
    newsletter = build_message(KIM)  # Stands in for a newsletter with an extreme naive Bayes score.
    if model == "fused":
        newsletter = (
            b"Subject: Club news\n\nThe spring fair opens on Saturday. Bring cakes, books and friends.\n"
        )
    with run_mx(trained) as mx:
        send_in_bulk(mx, [newsletter + b"Sent to member%d\n" % number for number in range(40)], 10)
        send_in_bulk(mx, generate_sample_mail(True, 4, seed=1), 1)
        assert mx.milter.read_log().count("verdict=spam") >= 43
        assert (count_held_messages(mx), "warning" in mx.milter.read_log()) == (0, False)


def test_one_text_with_a_certain_score_is_held(trained):
    trained.configure(hold_outgoing=True)
    with run_mx(trained) as mx:
        send_in_bulk(mx, generate_sample_mail(True, 8, seed=1), 1)
        scores = [*map(float, re.findall(r"score=(\S+)", mx.milter.read_log()))]
        raw = generate_sample_mail(True, 8, seed=1)[scores.index(max(scores))]
        send_in_bulk(mx, [raw] * 12, 10)
        assert count_held_messages(mx) >= 3


def test_one_message_that_scores_as_spam_still_earns_a_reply(trained):
    trained.configure(spam_threshold=0.8)
    with run_mx(trained) as mx:
        assert earns_reply(mx, "1@example.org", spam=True)
        assert "not tagged: verdict=spam" in mx.milter.read_log()


def test_mail_is_delivered_if_the_state_is_unusable(trained):
    trained.configure(hold_outgoing=True, spam_threshold=0.8)
    with run_mx(trained) as mx:
        mx.submit_message(build_message(KIM), BOB)
        [path] = trained.settings.live_directory.glob("burst-*")
        path.unlink()
        path.mkdir()
        assert earns_reply(mx, "1@example.org")
        assert "warning: hijacked logins are not detected" in mx.milter.read_log()
