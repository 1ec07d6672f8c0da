"""Aggregates the daily counts of a period, and detects SASL logins with a spike in outgoing spam."""

from collections import Counter
from collections.abc import Iterable
from datetime import date, timedelta
from statistics import median
from typing import NamedTuple

from milter_nb.config import Settings
from milter_nb.errors import StoreError
from milter_nb.stats.daily import UNSCORED, VERDICTS, read_daily_counts
from milter_nb.stats.logins import LoginStats, decrypt_name, read_logins

# A login is reported if a day's spam reaches _MIN_SPAM_COUNT and _SPIKE_FACTOR times its daily median.
_MIN_SPAM_COUNT, _SPIKE_FACTOR = 3, 3
_BASELINE_DAYS = 28


class Counts(NamedTuple):
    """Message counts for a period. `rescued` and `junked` count users' moves out of and into Junk."""

    scored: int
    flagged: int
    unsure: int
    unscored: int
    rescued: int
    junked: int
    outgoing: int
    outgoing_spam: int


class SuspectLogin(NamedTuple):
    """A SASL `login` whose outgoing spam spiked on the day `since`."""

    login: str | None  # None if the name cannot be decrypted.
    since: date
    sent: int  # Messages sent on or after `since`.
    spam: int


class Report(NamedTuple):
    """The counts per day, their `total`, and the possibly compromised logins."""

    days: dict[date, Counts]  # Oldest first, from the first day that has any.
    total: Counts
    suspect_logins: list[SuspectLogin]  # In descending order of spam count.


def make_report(settings: Settings, day_count: int, today: date) -> Report:
    """Return the report for the `day_count` days that end with `today`."""
    period = [today - timedelta(days_ago) for days_ago in reversed(range(day_count))]
    try:
        daily_counts = read_daily_counts(settings)
        suspects = [
            suspect
            for login in read_logins(settings)
            if (suspect := _detect_spam_spike(login, period[0], settings))
        ]
    except OSError as error:
        raise StoreError(
            f"cannot read {error.filename or settings.live_directory}: {error.strerror}. "
            "Repeat the command with sudo, or name another database with --db."
        ) from error
    first_day = min(daily_counts, default=date.max)
    days = {day: _build_counts(daily_counts.get(day, Counter())) for day in period if day >= first_day}
    suspects.sort(key=lambda suspect: (-suspect.spam, suspect.login or ""))
    return Report(days, sum_counts(days.values()), suspects)


def sum_counts(days: Iterable[Counts]) -> Counts:
    return Counts(*map(sum, zip(_build_counts(Counter()), *days, strict=True)))


def _build_counts(kinds: Counter[str]) -> Counts:
    return Counts(
        scored=sum(kinds[kind] for kind in VERDICTS),
        flagged=kinds["spam"],
        unsure=kinds["unsure"],
        unscored=sum(kinds[kind] for kind in UNSCORED),
        rescued=kinds["rescued"],
        junked=kinds["junked"],
        outgoing=kinds["sent_ham"] + kinds["sent_spam"],
        outgoing_spam=kinds["sent_spam"],
    )


def _detect_spam_spike(login: LoginStats, start: date, settings: Settings) -> SuspectLogin | None:
    for day, (_, spam) in sorted(login.days.items()):
        if day >= start and spam >= _MIN_SPAM_COUNT:
            baseline = median(
                login.days.get(day - timedelta(1 + days_ago), (0, 0))[1] for days_ago in range(_BASELINE_DAYS)
            )
            if spam >= _SPIKE_FACTOR * baseline:
                since = [counts for later, counts in login.days.items() if later >= day]
                return SuspectLogin(
                    decrypt_name(login.encrypted_name, settings), day, *map(sum, zip(*since, strict=True))
                )
    return None
