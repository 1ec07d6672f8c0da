"""The workers' heartbeats and counters: in shared memory for other processes, and by day on disk."""

import mmap
import time
from bisect import bisect_left
from datetime import date

from milter_nb.config import Settings
from milter_nb.errors import ConfigError
from milter_nb.owners import OwnerResolver
from milter_nb.server.log import log
from milter_nb.stats.daily import MAIL_FILE, UNSCORED, VERDICTS, DayCounter, read_totals
from milter_nb.stats.logins import expire_logins, record_sent_message

MAX_ROWS = 1024
LATENCY_BOUNDS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.05, 0.25, 1.0, 2.5)

_OUTCOMES = (*VERDICTS, *UNSCORED, "sent_ham", "sent_spam")
_HEARTBEAT, _IS_READY, _SECONDS, _FIRST_OUTCOME = range(4)
_FIRST_BUCKET = _FIRST_OUTCOME + len(_OUTCOMES)
_COLUMN_COUNT = _FIRST_BUCKET + len(LATENCY_BOUNDS) + 1
_OUTCOME_COLUMNS = {outcome: _FIRST_OUTCOME + index for index, outcome in enumerate(_OUTCOMES)}


class WorkerCounters:
    """One worker's `cells` of shared memory. It has one writer at a time, so it needs no lock.

    A replacement worker continues from the existing counts.
    """

    def __init__(self, cells: memoryview[float]) -> None:
        self._cells = cells
        self._daily: DailyCounts | None = None

    def enable_daily_counts(self, settings: Settings) -> None:
        """Also write all later counts to disk. The worker calls this after the fork."""
        self._daily = DailyCounts(settings)

    def record_heartbeat(self, *, is_ready: bool = True) -> None:
        """Record a heartbeat. The supervisor records the first, with `is_ready` false."""
        self._cells[_HEARTBEAT], self._cells[_IS_READY] = time.monotonic(), is_ready

    @property
    def is_ready(self) -> bool:
        """Whether the worker's event loop has completed one iteration."""
        return bool(self._cells[_IS_READY])

    def get_heartbeat_age(self) -> float:
        """Return the seconds since the last heartbeat."""
        return time.monotonic() - self._cells[_HEARTBEAT]

    def count_incoming(self, outcome: str, seconds: float) -> None:
        """Count an incoming message with a latency of `seconds`. `outcome` is a verdict or a reason."""
        if outcome not in _OUTCOME_COLUMNS:
            outcome = "error"
        self._cells[_OUTCOME_COLUMNS[outcome]] += 1
        self._cells[_SECONDS] += seconds
        self._cells[_FIRST_BUCKET + bisect_left(LATENCY_BOUNDS, seconds)] += 1
        if self._daily:
            self._daily.add(outcome)

    def count_outgoing(self, login: str, is_spam: bool) -> None:
        outcome = "sent_spam" if is_spam else "sent_ham"
        self._cells[_OUTCOME_COLUMNS[outcome]] += 1
        if self._daily:
            self._daily.add(outcome, login)


class SharedCounters:
    """A shared memory table with one row of counters for each worker. Create it before forking."""

    def __init__(self, settings: Settings) -> None:
        self._cells = memoryview(mmap.mmap(-1, 8 * MAX_ROWS * _COLUMN_COUNT)).cast("d")
        # Start from the saved totals, so that the metrics agree with `report`.
        saved_totals = read_totals(settings)
        for outcome, column in _OUTCOME_COLUMNS.items():
            self._cells[column] = saved_totals[outcome]

    def get_row(self, index: int) -> WorkerCounters:
        return WorkerCounters(self._cells[index * _COLUMN_COUNT : (index + 1) * _COLUMN_COUNT])

    def compute_totals(self) -> tuple[dict[str, float], list[float], float]:
        """Return message counts by outcome, counts by latency bucket, and total latency in seconds."""
        sums = [sum(self._cells[column::_COLUMN_COUNT]) for column in range(_COLUMN_COUNT)]
        return (
            {name: sums[column] for name, column in _OUTCOME_COLUMNS.items()},
            sums[_FIRST_BUCKET:],
            sums[_SECONDS],
        )


class DailyCounts:
    """Writes one worker's daily counts to disk. A failure is logged once, and does not affect tagging."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._owners: OwnerResolver | None = None
        self._counter: DayCounter | None = None
        self._day = date.min
        self._minute = -1.0
        self._has_warned = False

    def add(self, kind: str, login: str | None = None) -> None:
        try:
            if (minute := time.time() // 60) != self._minute:  # Every time zone's days start on a minute.
                self._minute = minute
                self._open_today()
            if self._counter:
                self._counter.add(kind)
                if login:
                    self._owners = self._owners or OwnerResolver(self._settings)
                    record_sent_message(
                        self._settings, self._owners.get_owner(login), self._day, kind == "sent_spam"
                    )
        except (OSError, ConfigError) as error:
            if not self._has_warned:
                log(f"warning: mail is not counted for `milter-nb report`: {error}. Run `milter-nb doctor`.")
            self._has_warned = True

    def _open_today(self) -> None:
        if (today := date.fromtimestamp(60 * self._minute)) != self._day:
            if self._counter:
                self._counter.close()
                self._counter = None
            self._counter = DayCounter(self._settings.live_directory / MAIL_FILE, today)
            self._day = today
            expire_logins(self._settings)
