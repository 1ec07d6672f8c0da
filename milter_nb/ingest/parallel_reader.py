"""Reads and parses folder entries in bounded memory, on all cores if there are many.

There is a parser for plain messages, and two for reports: messages that carry the mail to learn as
attachments.
"""

import fcntl
import os
import pickle
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import BinaryIO, NamedTuple

from milter_nb.dataset.parsing import (
    UNLEARNABLE,
    ParsedMail,
    PriorVerdict,
    get_reader,
    parse_mail,
    parse_timestamp,
)
from milter_nb.dataset.submission import find_submitter
from milter_nb.errors import SourceError
from milter_nb.message.header_fields import Header
from milter_nb.message.trace_headers import parse_trace
from milter_nb.processes import count_usable_cores, fork_child
from milter_nb.sources import Entry, Folder, Mail, NotMail
lazy from milter_nb.message.mime import extract_attached_messages

_MIN_ENTRIES_TO_FORK = 2000
_ENTRIES_PER_CHUNK = 200  # Consecutive entries that one child process reads.
_PACKET_BYTES = 1 << 20


class ParseResult(NamedTuple):
    """One parsed message, or the reason why it was skipped."""

    entry_index: int  # Index into the job's entries.
    source: str
    parsed: ParsedMail
    is_standalone: bool = False
    skip_reason: str | None = None
    reporter: str = ""  # The user who sent it to the report mailbox.
    reported_at: int = 0


Parser = Callable[[int, Mail], Iterator[ParseResult]]


class ReadJob(NamedTuple):
    """The `entries` of `folder` to read, and the `parser` for their messages."""

    folder: Folder
    entries: Sequence[Entry]
    parser: Parser


def parse_message(entry_index: int, mail: Mail, *, is_owned: bool) -> Iterator[ParseResult]:
    """Parse `mail` itself, not its attachments. `is_owned` means that it is learned for one user."""
    yield _build_result(entry_index, mail, parse_mail(mail.raw, is_owned=is_owned))


def _build_result(entry_index: int, mail: Mail, parsed: ParsedMail) -> ParseResult:
    skip_reason = (
        "it holds the GTUBE test string" if parsed.prior_verdict == PriorVerdict.UNLEARNABLE else None
    )
    return ParseResult(entry_index, mail.source, parsed, mail.is_standalone, skip_reason)


def read_folders(jobs: Sequence[ReadJob]) -> Iterator[Iterator[ParseResult]]:
    """Yield an iterator of results for each of `jobs`. Each must be exhausted, and may raise SourceError."""
    should_fork = sum(len(job.entries) for job in jobs) >= _MIN_ENTRIES_TO_FORK and count_usable_cores() > 1
    if not (should_fork and all(job.folder.forkable for job in jobs)):
        for job in jobs:
            if job.entries:
                job.folder.plan_reads(job.entries)
            yield _read_entries(job, range(len(job.entries)))
        return

    # Load the kernels and lookup tables before forking, so that the children share them.
    get_reader().warm_up()
    [*jobs[-1].parser(0, Mail("", b"From: a@example.org\n\n", False))]
    chunks = [(job, indices) for job in jobs for indices in _split_into_chunks(job)]
    with ExitStack() as exit_stack:
        core_count = count_usable_cores()
        pipes = [
            _fork_reader(chunks[child_index::core_count], exit_stack) for child_index in range(core_count)
        ]
        chunk_pipes = (pipes[chunk_index % core_count] for chunk_index in range(len(chunks)))
        for job in jobs:
            yield _receive_chunks(job.folder, [next(chunk_pipes) for _ in _split_into_chunks(job)])


def _split_into_chunks(job: ReadJob) -> list[range]:
    indices = range(len(job.entries))
    return [indices[start : start + _ENTRIES_PER_CHUNK] for start in indices[::_ENTRIES_PER_CHUNK]]


def _read_entries(job: ReadJob, indices: range) -> Iterator[ParseResult]:
    for index in indices:
        for mail in job.folder.read_messages(job.entries[index]):
            if isinstance(mail, NotMail):
                yield ParseResult(index, mail.source, UNLEARNABLE, skip_reason=mail.reason)
            else:
                yield from job.parser(index, mail)


def _fork_reader(chunks: list[tuple[ReadJob, range]], exit_stack: ExitStack) -> BinaryIO:
    """Fork a child that reads `chunks`, and return its pipe, whose capacity limits how far it reads ahead.

    Closing `exit_stack` kills and reaps the child.
    """
    read_fd, write_fd = os.pipe()
    with suppress(OSError):
        fcntl.fcntl(write_fd, fcntl.F_SETPIPE_SZ, _PACKET_BYTES)

    def send_chunks() -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        with open(write_fd, "wb") as pipe:
            for job, indices in chunks:
                _send_chunk(_read_entries(job, indices), pipe)

    child_pid = fork_child(send_chunks)
    os.close(write_fd)
    exit_stack.callback(os.waitpid, child_pid, 0)
    exit_stack.callback(os.kill, child_pid, signal.SIGKILL)
    return exit_stack.enter_context(open(read_fd, "rb"))


def _send_chunk(chunk: Iterator[ParseResult], pipe: BinaryIO) -> None:
    """Write the results in `chunk` to `pipe` as pickled (packet, trailer) pairs.

    The trailer is True if more packets follow, False at the end of the chunk, or the exception that ended it.
    """
    packet, packet_bytes = [], 0
    trailer: bool | Exception = False
    try:
        for result in chunk:
            # Plain tuples, because named tuples are slow to pickle.
            packet.append((*result[:2], tuple(result.parsed), *result[3:]))
            if (
                packet_bytes := packet_bytes + len(result.parsed.compressed_excerpt or b"") + 300
            ) > _PACKET_BYTES:
                pickle.dump((packet, True), pipe)
                packet, packet_bytes = [], 0
    except Exception as error:
        trailer = error
    pickle.dump((packet, trailer), pipe)
    pipe.flush()


def _receive_chunks(folder: Folder, pipes: list[BinaryIO]) -> Iterator[ParseResult]:
    """Yield one chunk from each of `pipes`. Raise the first error last, so that the pipes stay in sync."""
    failure = None
    for pipe in pipes:
        trailer: bool | Exception = True
        while trailer is True:
            packet: list[tuple] = []  # type: ignore[type-arg]
            trailer = SourceError(f"a process reading {folder.identity} was killed. Check for low memory.")
            with suppress(EOFError, pickle.UnpicklingError):
                packet, trailer = pickle.load(pipe)
            for entry_index, source, parsed, *rest in packet:
                yield ParseResult(entry_index, source, ParsedMail(*parsed), *rest)
        failure = failure or trailer
    if isinstance(failure, Exception):
        raise failure


def parse_attachments(entry_index: int, report: Mail, *, is_owned: bool) -> Iterator[ParseResult]:
    """Parse each message that is attached to `report`."""
    attachments = [raw for raw in extract_attached_messages(report.raw) if raw.strip()]
    if not attachments:
        yield ParseResult(entry_index, report.source, UNLEARNABLE, skip_reason="it has no message attached")
    for raw in attachments:
        result = _build_result(entry_index, report, parse_mail(raw, is_owned=is_owned, is_attached=True))
        yield result._replace(is_standalone=report.is_standalone and len(attachments) == 1)


def parse_user_report(entry_index: int, report: Mail) -> Iterator[ParseResult]:
    """Parse a `report` in the report mailbox. Anyone can send to it, so the sender must have logged in."""
    if not (user := find_submitter(report.raw, parse_trace(report.raw))):
        yield ParseResult(entry_index, report.source, UNLEARNABLE, skip_reason="its sender had not logged in")
        return
    # The topmost Received field was added by this site.
    reported_at = parse_timestamp(Header(report.raw).get_first_value(b"received"))
    for result in parse_attachments(entry_index, report, is_owned=True):
        yield result._replace(is_standalone=False, reporter=user, reported_at=reported_at)
