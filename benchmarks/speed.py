"""Times milter-nb on any labelled mail: python benchmarks/speed.py --spam PATH --ham PATH"""

import sys
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import click

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # The checkout, for `benchmarks` and `tests`.

from benchmarks.bench import Bench
from benchmarks.meters import print_headings
from benchmarks.rows import GROUPS
from milter_nb.cli import options
from milter_nb.config import MODELS, Settings
from milter_nb.errors import MilterNbError

_MIN_MESSAGES = 20
_COUNT = {"type": click.IntRange(_MIN_MESSAGES), "metavar": "N"}


@click.command(context_settings=options.CONTEXT_SETTINGS)
@options.spam
@options.ham
@click.option("--rows", multiple=True, type=click.Choice([*GROUPS]), help="May be repeated.  [default: all]")
@click.option("--lessons", **_COUNT, help="Messages to learn.  [default: as many as are given]")
@click.option("--files", **_COUNT, help="Maildir files for the nightly run.  [default: as --lessons]")
@click.option("--messages", **_COUNT, default=5000, help="Messages for the milter.  [default: 5000]")
def speed(
    spam: tuple[str, ...],
    ham: tuple[str, ...],
    rows: tuple[str, ...],
    lessons: int | None,
    files: int | None,
    messages: int,
) -> None:
    """Time the commands and the milter in a scratch directory, and print a Markdown table.

    The mail is cut down, or multiplied into distinct copies, to reach each N. Memory is a command's
    largest process at its peak, or the PSS of all the milter's processes. It needs the `test` extra.
    """
    mail = [
        (label, message.raw)
        for label, paths in (("spam", spam), ("ham", ham))
        for message in options.iter_mail(paths, Settings(), ham=label == "ham")
    ]
    if len({label for label, _ in mail}) < 2:
        raise click.UsageError("give mail for both --spam and --ham.")
    Random(0).shuffle(mail)
    lessons = lessons or len(mail)
    with TemporaryDirectory(prefix="milter-nb-") as scratch:
        bench = Bench(Path(scratch), mail, lessons, files or lessons, messages)
        _compile_kernels(bench)
        print_headings()
        for name in dict.fromkeys(rows or GROUPS):
            GROUPS[name](bench)


def _compile_kernels(bench: Bench) -> None:
    site = bench.create_site(min_lessons=1)
    site.train_samples("--user", "ann", count=_MIN_MESSAGES)
    for model in MODELS:
        site.train("--model", model)
        site.run("explain", site.write_file(bench.traffic[0]))


if __name__ == "__main__":
    try:
        speed()
    except MilterNbError as error:
        sys.exit(f"Error: {error}")
