"""The `backup` and `restore` commands."""

from pathlib import Path

import click

from milter_nb.cli import options, terminal
from milter_nb.config import load_settings
lazy from milter_nb.dataset.retention import format_lesson_count, log_evictions
lazy from milter_nb.stats.logins import create_key_pair
lazy from milter_nb.store import backup as store_backup
lazy from milter_nb.store.backup import create_backup
lazy from milter_nb.store.examples import open_store
lazy from milter_nb.store.health import OTHER_RUN
lazy from milter_nb.training.publishing import update_model_file


@click.command()
@click.argument("file", type=options.PATH)
@options.db
@options.config
def backup(file: str, config: str | None, db: str | None) -> None:
    """Copy the database to FILE. The milter can keep running."""
    create_backup(Path(load_settings(config, db=db).db), Path(file))


@click.command()
@click.argument("file", type=options.PATH)
@click.option(
    "--salvage", is_flag=True, help="FILE is a damaged backup or lessons.mdb: recover intact records."
)
@options.db
@options.config
def restore(file: str, salvage: bool, config: str | None, db: str | None) -> None:
    """Replace the database with the backup in FILE."""
    settings = load_settings(config, db=db)
    if any(loss := store_backup.restore_backup(Path(settings.db), Path(file), salvage=salvage)):
        terminal.print_warning(
            f"Warning: {file} was made from a damaged database. It is restored, but for {loss}."
        )
    with open_store(Path(settings.db), run=OTHER_RUN) as lessons:
        create_key_pair(Path(settings.db))
        if salvage:
            with lessons.begin_transaction():
                example_count = lessons.count_examples()
            terminal.print_warning(f"Salvaged {format_lesson_count(example_count)}.")
        update_model_file(
            lessons, settings, lambda retired: log_evictions(retired, settings, terminal.print_warning)
        )
