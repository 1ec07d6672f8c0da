"""The `milter-nb-train` command."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from os.path import realpath

import click
lazy from rich.console import Console
lazy from rich.progress import Progress

from milter_nb import __version__
from milter_nb.cli import options, terminal
from milter_nb.config import MODELS, load_settings
from milter_nb.escaping import escape_unprintable
lazy from milter_nb.dataset.label_rules import Outcome
lazy from milter_nb.dataset.writer import Observer
lazy from milter_nb.training.run import TrainingRequest, run_training


@click.command("milter-nb-train", cls=options.MultiPathCommand, context_settings=options.CONTEXT_SETTINGS)
@options.spam
@options.ham
@click.option("--forget", multiple=True, type=options.PATH, help="Mail to unlearn. May be repeated.")
@click.option("--user", metavar="ADDRESS", default="", help="Learn the mail as this recipient's lessons.")
@click.option("--reports", is_flag=True, help="The mail is reports: learn the messages attached to it.")
@click.option("--undo", is_flag=True, help="Revert the lessons of --user --since a date.")
@click.option(
    "--since", type=options.TimestampType(), help="For --undo, such as 2026-03-31 or 2026-03-31T14:30."
)
@click.option("--erase-user", multiple=True, metavar="ADDRESS", help="Erase all data from this user's mail.")
@click.option("--model", type=click.Choice(MODELS), help="The model to fit, now and from now on.")
@click.option("--corrections", is_flag=True, help="Learn only what users have moved into or out of Junk.")
@click.option("--imap-password-file", type=options.PATH, metavar="FILE", help="The password for IMAP URLs.")
@click.option("--quiet", "-q", is_flag=True, help="Omit the summary line.")
@options.db
@options.config
@click.version_option(__version__)
def milter_nb_train(
    spam: tuple[str, ...],
    ham: tuple[str, ...],
    forget: tuple[str, ...],
    user: str,
    reports: bool,
    undo: bool,
    since: float | None,
    erase_user: tuple[str, ...],
    corrections: bool,
    quiet: bool,
    config: str | None,
    **overrides: str | None,
) -> None:
    """Learn spam and ham, and publish the weight table.

    PATH is one message, a folder of messages, a Maildir, an mbox, imaps://USER@HOST/FOLDER, or - for
    standard input. With no mail named, it learns from the sources in the configuration, the users'
    mailboxes and their corrections.
    """
    has_mail_paths = bool(spam or ham or forget)
    if undo and (has_mail_paths or not user.strip() or since is None):
        raise click.UsageError("--undo needs --user and --since, and takes no mail.")
    if since is not None and not undo:
        raise click.UsageError("--since goes with --undo.")
    if user and not (has_mail_paths or undo):
        raise click.UsageError("--user needs --spam, --ham, --forget or --undo. To erase, use --erase-user.")
    if reports and not has_mail_paths:
        raise click.UsageError("--reports needs --spam, --ham or --forget.")
    if any(not address.strip("<> \t") for address in erase_user):
        raise click.UsageError("--erase-user needs an address.")
    options.check_stdin(*spam, *ham, *forget)
    settings = load_settings(config, **overrides)
    is_nightly = not (has_mail_paths or erase_user or corrections or undo)
    if is_nightly:
        spam, ham = settings.spam, settings.ham
    # Importing a correction deletes it from the spool, so a run with another --db must not import any.
    is_live = realpath(settings.db) == realpath(load_settings(config).db)
    imports_spool = corrections or (is_live and (is_nightly or undo or bool(erase_user)))
    request = TrainingRequest(spam, ham, forget, user, erase_user, is_nightly, imports_spool, reports, since)
    with open_observer() as observer:
        result = run_training(request, settings, observer)
    for failure in result.failures:
        terminal.print_warning(f"Error: {failure}")
    if not quiet:
        outcomes = [outcome for outcome in Outcome if outcome != Outcome.FORGOTTEN or forget or erase_user]
        counts = [f"{result.outcome_counts[outcome]} {outcome.value}" for outcome in outcomes]
        if undo:
            counts = [f"{result.undone.undone_count} undone", f"{result.undone.restored_count} restored"]
        if evicted_count := result.evicted.expired_count + result.evicted.over_capacity_count:
            counts.append(f"{evicted_count} retired")
        terminal.print_paragraph(", ".join(counts))
    sys.exit(bool(result.failures))


class _WarningObserver:
    def add_total(self, entries: int) -> None:
        pass

    add_progress = add_total
    warn = staticmethod(terminal.print_warning)


class _ProgressObserver:
    """Redraws `progress` only on updates, because a refresh thread would not survive a fork."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._total = progress, 0
        self._task = progress.add_task("Learning", total=None)

    def add_total(self, entries: int) -> None:
        self._total += entries
        self._progress.update(self._task, total=self._total, refresh=True)

    def add_progress(self, entries: int) -> None:
        self._progress.update(self._task, advance=entries, refresh=True)

    def warn(self, text: str) -> None:
        self._progress.console.out(
            "\n".join(terminal.wrap_text(escape_unprintable(text), "", "  ")), highlight=False
        )


@contextmanager
def open_observer() -> Iterator[Observer]:
    """Yield an observer that prints warnings, and a progress bar if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield _WarningObserver()
        return
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as progress:
        yield _ProgressObserver(progress)
