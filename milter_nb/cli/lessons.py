"""The `lessons` command."""

import json
import sys
import time
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

import click

from milter_nb.cli import options, terminal
from milter_nb.config import load_settings
lazy from milter_nb.dataset.listing import ExampleDescription, ExampleListing, UserSummary
lazy from milter_nb.store.examples import STORE_FILE, open_store
lazy from milter_nb.store.files import translate_errors


@click.command()
@click.option("--user", metavar="ADDRESS", default="", help="List this user's lessons.")
@click.option(
    "--since",
    type=options.TimestampType(),
    help="Only what was learned since then, such as 2026-03-31T14:30.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object per lesson.")
@options.db
@options.config
def lessons(user: str, since: float | None, as_json: bool, config: str | None, db: str | None) -> None:
    """Show each user's lessons.

    It prints a line for each user, unreliable users first. With --user it lists that user's lessons, and
    whether the shared model uses each. `milter-nb-train --undo` reverts lessons.
    """
    settings = load_settings(config, db=db)
    directory = Path(settings.db)
    with translate_errors("read", directory):
        if not (directory / STORE_FILE).exists():
            terminal.print_warning(
                f"{directory} holds no lessons. Train first, or name the database with --db."
            )
            return
    with open_store(directory) as store:
        if store.damage_warning:
            terminal.print_warning(f"Warning: {store.damage_warning}")
        listing = ExampleListing(store, settings, user, since)
        summary = listing.summarize_users()
        examples = listing.describe_examples() if as_json or user else []
    # Print after closing the store, or a pager would block every writer.
    if as_json:
        sys.stdout.writelines(json.dumps(_serialize_example(example)) + "\n" for example in examples)
    elif summary:
        _print_examples(examples)
        _print_summary(summary, with_hint=not user)
    else:
        user_suffix = f" from {user}" if user else ""
        terminal.print_paragraph(
            f"There are no lessons{user_suffix}{'' if since is None else ' since then'}."
        )


def _serialize_example(example: ExampleDescription) -> dict[str, object]:
    return {
        "owner": example.owner or None,
        "label": _format_label(example.is_spam),
        "learned": _format_iso_time(example.stored_at),
        "how": example.label_source,
        "used": not example.exclusion_reason,
        "from": example.sender,
        "subject": example.subject,
        "reason": example.exclusion_reason or None,
        "acted": _format_iso_time(example.labeled_at),
        "replaced": None if example.previous_is_spam is None else _format_label(example.previous_is_spam),
    }


def _print_examples(examples: Iterable[ExampleDescription]) -> None:
    for example in examples:
        previous_label = (
            f", was {_format_label(example.previous_is_spam)}"
            if example.previous_is_spam not in (None, example.is_spam)
            else ""
        )
        state = f"left out: {example.exclusion_reason}" if example.exclusion_reason else "used"
        terminal.print_paragraph(
            f"{example.label_source}{previous_label}; {state}",
            f"{_format_minute(example.stored_at)}  {_format_label(example.is_spam):4}  ",
        )
        sender, subject = (
            terminal.truncate_text(example.sender, 30),
            terminal.truncate_text(example.subject, 46),
        )
        click.echo(f"  {sender}  {subject}".rstrip())
    if examples:
        click.echo()


def _print_summary(summary: list[UserSummary], with_hint: bool) -> None:
    rows = [
        (
            "!" * user.is_unreliable,
            *map(str, user[1:6]),
            _format_minute(user.last_stored_at)[:10],
            user.name or "(no owner)",
        )
        for user in summary
    ]
    terminal.print_table(
        [("", "spam", "ham", "moves", "bulk", "left out", "latest", "user"), *rows], "<>>>>><<"
    )
    if any(user.is_unreliable for user in summary):
        terminal.print_paragraph()
        terminal.print_paragraph(
            "Many lessons are left out of the shared model, or were moved in bulk.", "!  "
        )
        if with_hint:
            terminal.print_paragraph("`milter-nb lessons --user ADDRESS` lists them.", "   ")
        terminal.print_paragraph(
            "`milter-nb-train --undo --user ADDRESS --since DATE` takes them back.", "   "
        )


def _format_label(is_spam: bool | None) -> str:
    return "spam" if is_spam else "ham"


@lru_cache(maxsize=64)
def _format_iso_time(timestamp: float) -> str:
    text = time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(timestamp))
    return f"{text[:-2]}:{text[-2:]}"


def _format_minute(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp))
