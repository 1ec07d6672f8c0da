"""Counts mail by local calendar day and kind.

A file is a list of records: day, kind and count. A process appends a record when it first counts that day and
kind, and is then its only writer. So a message costs one write and no lock, and a killed process loses
nothing. The file is not memory-mapped, because a full disk would then raise SIGBUS.
"""

import fcntl
import os
import struct
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import closing, suppress
from datetime import date
from pathlib import Path

from milter_nb.config import Settings
from milter_nb.stats.files import decode_day, encode_day, open_for_writing, read_file

# A record stores its kind as an index into this tuple, so only append to it.
KINDS = ("spam", "unsure", "ham", "untrained", "table", "error", "sent_ham", "sent_spam", "rescued", "junked")
VERDICTS, UNSCORED = KINDS[:3], KINDS[3:6]
MAIL_FILE, _MOVES_FILE = "mail-by-day", "moves-by-day"  # Written by the milter; by the trainer.

_RECORD = struct.Struct("<HHI")


class DayCounter:
    """Increments the counts for `day` in the file at `path`. Create it after forking."""

    def __init__(self, path: Path, day: date) -> None:
        self._descriptor, self._day = open_for_writing(path), encode_day(day)
        self._records: dict[str, list[int]] = {}  # By kind: file offset, index in KINDS, count.

    def add(self, kind: str, count: int = 1) -> None:
        if record := self._records.get(kind):
            record[2] += count
            os.pwrite(self._descriptor, _RECORD.pack(self._day, record[1], record[2]), record[0])
            return
        descriptor, kind_index = self._descriptor, KINDS.index(kind)
        size = os.fstat(descriptor).st_size
        if partial_bytes := size % _RECORD.size:  # A truncated file: blank the incomplete record.
            os.pwrite(descriptor, bytes(_RECORD.size), size - partial_bytes)
        # The kernel serializes appends, and leaves the file position after ours.
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_APPEND)
        try:
            os.write(descriptor, _RECORD.pack(self._day, kind_index, count))
        finally:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)  # On Linux, O_APPEND overrides pwrite's offset.
        self._records[kind] = [os.lseek(descriptor, 0, os.SEEK_CUR) - _RECORD.size, kind_index, count]

    def close(self) -> None:
        os.close(self._descriptor)


def record_moves(settings: Settings, moves: Iterable[tuple[float, bool]]) -> None:
    """Count users' corrections. Each item of `moves` is a timestamp and whether the new label is spam."""
    by_day = Counter(
        (date.fromtimestamp(timestamp), "junked" if is_spam else "rescued") for timestamp, is_spam in moves
    )
    with suppress(OSError):  # Training must continue. `doctor` checks the directory.
        for (day, kind), count in by_day.items():
            with closing(DayCounter(settings.live_directory / _MOVES_FILE, day)) as counter:
                counter.add(kind, count)


def read_daily_counts(settings: Settings) -> dict[date, Counter[str]]:
    """Return the counts of each day. Raises OSError."""
    days: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for name in MAIL_FILE, _MOVES_FILE:
        content = read_file(settings.live_directory / name)
        for day, kind, count in _RECORD.iter_unpack(content[: len(content) - len(content) % _RECORD.size]):
            if count and kind < len(KINDS):  # A power cut may leave zeros.
                days[day][KINDS[kind]] += count
    return {decode_day(number): counts for number, counts in days.items()}


def read_totals(settings: Settings) -> Counter[str]:
    """Return the counts summed over all days, or no counts if they cannot be read."""
    totals: Counter[str] = Counter()
    with suppress(OSError):
        for counts in read_daily_counts(settings).values():
            totals.update(counts)
    return totals
