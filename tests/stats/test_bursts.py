"""When a login counts as hijacked, and when that ends."""

import fcntl
import os

import pytest

from milter_nb.config import DAY
from milter_nb.doctor.hijacked import check_hijacked_logins
from milter_nb.stats.bursts import SentSpam, read_hijacked_logins, update_burst
from milter_nb.stats.logins import erase_login, expire_logins
from milter_nb.stats.text_sketch import compute_sketch

KIM, START = "kim@example.org", 4e9


def build_spam(number, recipient_count=50, is_varied=True, is_certain=False, has_unsubscribe=False):
    recipients = [b"%d-%d@example.net" % (number, index) for index in range(recipient_count)]
    text = b" ".join(b"word%d-%d" % (number * is_varied, index) for index in range(60))
    return SentSpam(recipients, compute_sketch(b"Dear %d, %b" % (number, text)), is_certain, has_unsubscribe)


def count_until_detection(settings, messages, interval=1, login=KIM):
    for index, spam in enumerate(messages):
        if update_burst(settings, KIM, login, spam, START + index * interval).detected_at:
            return index + 1
    return None


@pytest.mark.parametrize(
    ("options", "interval", "expected"),
    [
        ({}, 1, 10),
        ({}, 3000, 10),
        ({}, 4000, None),
        ({"is_varied": False, "is_certain": True}, 1, 10),
        ({"is_varied": False}, 1, 40),
        ({"is_varied": False, "has_unsubscribe": True}, 1, None),
        ({"is_varied": False, "recipient_count": 1}, 1, None),
    ],
)
def test_detection_thresholds(site, options, interval, expected):
    messages = [build_spam(number, **options) for number in range(300)]
    assert count_until_detection(site.settings, messages, interval) == expected


def test_reporting_spam_to_one_address_is_not_detected(site):
    messages = [build_spam(number)._replace(recipients=[b"abuse@example.net"]) for number in range(100)]
    assert count_until_detection(site.settings, messages) is None


def test_a_small_share_of_spam_is_not_detected(site):
    messages = [None if number % 10 else build_spam(number) for number in range(500)]
    assert count_until_detection(site.settings, messages) is None


def test_the_state_ends_seven_days_after_the_last_spam(site):
    settings = site.settings
    count_until_detection(settings, map(build_spam, range(10)))
    update_burst(settings, KIM, KIM, build_spam(0), START + 2 * DAY)
    for day, expected in (8, True), (10, False):
        assert bool([*read_hijacked_logins(settings, START + day * DAY)]) == expected
        assert bool(update_burst(settings, KIM, KIM, None, START + day * DAY).detected_at) == expected
    assert not update_burst(settings, KIM, KIM, build_spam(0), START + 10 * DAY).detected_at


def test_the_file_is_bounded_private_and_usable_while_locked(site):
    settings = site.settings
    count_until_detection(settings, map(build_spam, range(10)))
    [path] = settings.live_directory.iterdir()
    size = path.stat().st_size
    with path.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert all(update_burst(settings, KIM, KIM, build_spam(n), START).detected_at for n in range(20))
    assert path.stat().st_size == size
    assert b"example" not in path.name.encode() + path.read_bytes()


def test_the_file_is_erased_and_expired(site):
    settings = site.settings
    update_burst(settings, KIM, KIM, build_spam(0), START)
    [path] = settings.live_directory.iterdir()
    assert (erase_login(settings, KIM), path.exists()) == (True, False)
    update_burst(settings, KIM, KIM, build_spam(0), START)
    os.utime(path, (0, 0))
    expire_logins(settings)
    assert not path.exists()


def test_doctor_escapes_the_login_and_works_without_the_key(site):
    count_until_detection(site.settings, map(build_spam, range(10)), login="kim\x1b[2J")
    assert "The login kim\\x1b[2J has" in next(check_hijacked_logins(site.settings)).text
    (site.db / "logins.key").unlink()
    assert "named in the milter's log" in next(check_hijacked_logins(site.settings)).text


def test_doctor_warns_that_hold_outgoing_needs_lessons(site):
    assert not [*check_hijacked_logins(site.settings)]
    site.configure(hold_outgoing=True)
    assert [finding.level for finding in check_hijacked_logins(site.settings)] == ["warning"]
