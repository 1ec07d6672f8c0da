"""Finds a delivered message by its Postfix queue id, and parses the verdict in its headers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import click

from milter_nb.cli import options, terminal
from milter_nb.config import Settings
from milter_nb.errors import SourceError
from milter_nb.message.header_fields import Header
from milter_nb.message.trace_headers import parse_trace
from milter_nb.owners import OwnerResolver
from milter_nb.scoring.verdict import Verdict
from milter_nb.sources import Entry, Mail
from milter_nb.sources.scan import UserFolder, find_all_folders

_BATCH_SIZE = 2000


class DeliveredMessage(NamedTuple):
    """A `mail` and the `user` whose mailbox holds it (empty if unknown)."""

    mail: Mail
    user: str


def parse_queue_id(argument: str) -> str:
    """Normalize an `argument` copied from a log line.

    Short queue ids are hexadecimal and are converted to upper case; long ones are case-sensitive.
    """
    match = re.fullmatch(r"\s*([0-9A-Za-z]{4,40}):?\s*", argument)
    if not match or match[1] == "NOQUEUE":
        raise click.UsageError(
            f"{argument!r} is not a queue id. Copy one from the mail log, such as 303E42DA1F."
        )
    return match[1].upper() if re.fullmatch(r"[0-9a-f]+", match[1]) else match[1]


def find_delivered_message(
    queue_id: str, path: str | None, user: str, settings: Settings
) -> DeliveredMessage:
    """Find `queue_id` in `path`, or else in the scanned mailboxes of `user` (of all users if empty).

    Only Received headers written by this site are matched.
    """
    if path:
        candidates: Iterable[DeliveredMessage] = (
            DeliveredMessage(mail, user) for mail in options.iter_mail([path], settings)
        )
    else:
        candidates = _search_mailboxes(_iter_mailboxes(user, settings), queue_id)
    for candidate in candidates:
        if any(hop.queue_id == queue_id for hop in parse_trace(candidate.mail.raw).hops):
            return candidate
    if path:
        raise SourceError(f"no message in {path} was received at this site with the queue id {queue_id}.")
    cause = (
        "is not in the scanned mailboxes"
        if settings.scan_inbox
        else "cannot be searched for without scan_inbox"
    )
    terminal.print_warning(
        f"Error: {queue_id} {cause}. Find its recipient (to=) in the mail log, and fetch it with:"
    )
    click.echo(
        f"\ndoveadm fetch -u USER text header Received {queue_id} | sed 1d |\n"
        f"  milter-nb explain --user USER --queue-id {queue_id} -",
        err=True,
    )
    raise click.exceptions.Exit(1)


def parse_delivery_verdict(raw: bytes, settings: Settings) -> Verdict | None:
    """Return the verdict that the milter wrote into the headers of `raw`, if any."""
    trace = parse_trace(raw)
    if not trace.status:
        return None
    score_header = Header(raw, trace.end or None).get_first_value(f"{settings.header_prefix}Score".encode())
    score = float(score_header) if re.fullmatch(rb"-?\d{1,30}\.\d+", score_header) else None
    return Verdict(trace.status.verdict, score, trace.status.reason, trace.status.limit)


def _iter_mailboxes(user: str, settings: Settings) -> Iterator[UserFolder]:
    owners = OwnerResolver(settings)
    for mailbox in find_all_folders(settings):
        if isinstance(mailbox, SourceError):
            terminal.print_warning(str(mailbox))
        elif not user or owners.get_owner(mailbox.user) == owners.get_owner(user):
            yield mailbox


def _search_mailboxes(mailboxes: Iterable[UserFolder], queue_id: str) -> Iterator[DeliveredMessage]:
    """Yield messages that contain `queue_id`, newest first, because Postfix reuses short ids."""
    all_entries: list[tuple[UserFolder, Entry]] = []
    for mailbox in mailboxes:
        try:
            all_entries += [(mailbox, entry) for entry in mailbox.folder.list_entries()]
        except SourceError as error:
            terminal.print_warning(str(error))
    # After `new/` or `cur/`, a Maildir's file names start with the time of delivery.
    all_entries.sort(key=lambda pair: pair[1].name[4:], reverse=True)
    for start in range(0, len(all_entries), _BATCH_SIZE):
        batch: defaultdict[UserFolder, list[Entry]] = defaultdict(list)
        for mailbox, entry in all_entries[start : start + _BATCH_SIZE]:
            batch[mailbox].append(entry)
        for mailbox, entries in batch.items():
            yield from _search_entries(mailbox, entries, queue_id)


def _search_entries(mailbox: UserFolder, entries: list[Entry], queue_id: str) -> Iterator[DeliveredMessage]:
    try:
        for entry in mailbox.folder.filter_entries(entries, queue_id.encode()):
            yield from (
                DeliveredMessage(mail, mailbox.user)
                for mail in mailbox.folder.read_messages(entry)
                if isinstance(mail, Mail)
            )
    except SourceError as error:
        terminal.print_warning(str(error))
