"""`milter-nb report`, over a real milter's counts and over counts made for earlier days."""

import json
import os
import signal
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import date, timedelta

import pytest

from milter_nb.config import DAY
from milter_nb.report.figures import make_report
from milter_nb.samples import generate_sample_mail
from milter_nb.server.shared_counters import DailyCounts
from milter_nb.stats.daily import MAIL_FILE, DayCounter, record_moves
from milter_nb.stats.logins import (
    RETENTION_DAYS,
    create_key_pair,
    erase_login,
    expire_logins,
    record_sent_message,
)
from tests.support.waiting import wait_until

[SPAM], [HAM] = generate_sample_mail(True, 1, seed=1), generate_sample_mail(False, 1, seed=1)
TODAY = date.today()


def get_json_report(site, *arguments):
    return json.loads(site.run("report", "--json", *arguments).stdout)


def record_counts(site, days_ago, **kinds):
    with closing(
        DayCounter(site.settings.live_directory / MAIL_FILE, TODAY - timedelta(days_ago))
    ) as counter:
        for kind, number in kinds.items():
            counter.add(kind, number)


def record_sent_mail(site, login, days_ago, spam, ham=0):
    site.db.mkdir(exist_ok=True)
    create_key_pair(site.db)
    for is_spam in [True] * spam + [False] * ham:
        record_sent_message(site.settings, login, TODAY - timedelta(days_ago), is_spam)


def get_suspect_logins(site, days=14):
    return make_report(site.settings, days, TODAY).suspect_logins


def test_counts_survive_killed_workers_and_a_killed_milter(trained):
    with trained.run_milter() as milter, ThreadPoolExecutor(4) as clients:
        assert len([*clients.map(milter.tag_message, [SPAM, SPAM, HAM] * 20)]) == 60
        for child in milter.list_children():
            os.kill(child, signal.SIGKILL)
        wait_until(lambda: milter.read_log().count("ended with status") == 2)
        milter.tag_message(HAM)
        milter.process.kill()
    trained.configure(min_lessons=1000)
    with trained.run_milter(listen=f"unix:{trained.root}/second.sock") as milter:
        milter.tag_message(SPAM)
    total = get_json_report(trained)["total"]
    assert (total["scored"], total["flagged"], total["unscored"]) == (61, 40, 1)


def test_mail_is_tagged_when_nothing_can_be_counted(trained):
    trained.settings.live_directory.mkdir(exist_ok=True)
    (target := trained.root / "precious").write_text("kept")
    (trained.settings.live_directory / MAIL_FILE).symlink_to(target)
    with trained.run_milter("--workers", 1) as milter:
        assert [milter.tag_message(SPAM)["X-Spam-Flag"] for _ in range(3)] == ["YES"] * 3
    assert milter.read_log().count("mail is not counted") == 1
    assert target.read_text() == "kept"
    assert "cannot read" in trained.run("report", status=1).stderr


def test_a_worker_starts_a_new_day_at_local_midnight(site, monkeypatch):
    midnight, counts = time.mktime(TODAY.timetuple()), DailyCounts(site.settings)
    for timestamp in (midnight - 1, midnight, midnight + 1):
        monkeypatch.setattr(time, "time", lambda timestamp=timestamp: timestamp)
        counts.add("ham")
    assert [day["scored"] for day in get_json_report(site)["days"]] == [1, 2]


def test_the_table_has_each_day_of_the_period(site):
    record_counts(site, 20, ham=999)
    record_counts(site, 2, ham=890, unsure=10, spam=100, table=3, error=1, sent_ham=7, sent_spam=1)
    record_moves(site.settings, [(time.time(), False)] + [(time.time(), True)] * 11)
    output = site.run("report", "--days", 3).stdout
    assert [" ".join(line.split()) for line in output.splitlines()[1:5]] == [
        f"{TODAY - timedelta(2)} 1,000 100 10 4 0 0 8 1",
        f"{TODAY - timedelta(1)} 0 0 0 0 0 0 0 0",
        f"{TODAY} 0 0 0 0 1 11 0 0",
        "Total 1,000 100 10 4 1 11 8 1",
    ]
    assert "rescued 1 (0.11% of legitimate mail) and junked 11 (10.0% of spam)" in " ".join(output.split())
    assert get_json_report(site, "--days", 365)["total"]["scored"] == 1999


def test_a_torn_write_loses_no_other_count(site):
    record_counts(site, 0, ham=5)
    with (site.settings.live_directory / MAIL_FILE).open("ab") as file:
        file.write(bytes(16) + b"\xff" * 11)
    record_counts(site, 0, ham=2)
    assert [day["scored"] for day in get_json_report(site)["days"]] == [7]


def test_a_new_site_has_an_empty_report_and_no_database_is_made(site):
    assert "No mail was counted" in site.run("report").stdout
    site.run("report", "--html", site.root / "page")
    assert "No mail was counted" in (site.root / "page").read_text()
    assert (get_json_report(site)["days"], site.db.exists()) == ([], False)


def test_only_a_login_with_a_spam_spike_is_reported(site):
    record_sent_mail(site, "stolen@example.org", 5, spam=0, ham=9)
    record_sent_mail(site, "stolen@example.org", 1, spam=30, ham=2)
    record_sent_mail(site, "stolen@example.org", 0, spam=10)
    record_sent_mail(site, "unlucky@example.org", 0, spam=2, ham=20)
    for days_ago in range(50):
        record_sent_mail(site, "newsletter@example.org", days_ago, spam=5, ham=5)
    assert get_suspect_logins(site) == [("stolen@example.org", TODAY - timedelta(1), 42, 40)]
    assert [suspect.login for suspect in get_suspect_logins(site, days=1)] == ["stolen@example.org"]


def test_login_names_are_encrypted_erased_and_expired(site):
    for login in "ann@example.org", "ann", "bob@example.org", "cy@example.org":
        record_sent_mail(site, login, 0, spam=4)
    live = site.settings.live_directory
    assert not any(b"example" in file.name.encode() + file.read_bytes() for file in live.iterdir())
    assert stat.S_IMODE((site.db / "logins.key").stat().st_mode) == 0o600
    assert [erase_login(site.settings, "ann@example.org") for _ in range(2)] == [True, False]
    assert [suspect.login for suspect in get_suspect_logins(site)] == ["bob@example.org", "cy@example.org"]
    os.utime(next(live.iterdir()), (0, time.time() - (RETENTION_DAYS + 1) * DAY))
    expire_logins(site.settings)
    (site.db / "logins.key").unlink()
    assert [suspect.login for suspect in get_suspect_logins(site)] == [None]
    assert "with sudo" in " ".join(site.run("report").stdout.split())


@pytest.mark.parametrize(("days", "bars"), [(3, 3), (365, 53)])
def test_the_page_has_a_bar_for_each_day_or_week_and_keeps_a_login_as_text(site, days, bars):
    for days_ago in range(days):
        record_counts(site, days_ago, ham=50)
    record_sent_mail(site, "<script>\x1b[2J", 0, spam=3)
    site.run("report", "--days", days, "--html", site.root / "page.html")
    page = (site.root / "page.html").read_text()
    assert page.count('<path class="ham"') == bars
    assert "&lt;script&gt;\\x1b[2J has suddenly sent spam" in page
    assert "<script" not in page


def test_the_page_does_not_replace_a_mailbox(site):
    mailbox = site.write_file(HAM)
    assert "exists" in site.run("report", "--html", mailbox, status=2).stderr
    assert mailbox.read_bytes() == HAM


def test_a_login_is_reported_before_any_training(site):
    site.db.mkdir(exist_ok=True)
    for _ in range(3):
        record_sent_message(site.settings, "kim@example.org", date.today(), is_spam=True)
    assert "kim@example.org has suddenly" in site.run("report").stdout
    assert "no database in" in site.run("report", "--db", site.root / "typo").stderr
