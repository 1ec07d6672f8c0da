"""The `demo` command: training and filtering in a temporary directory."""

from pathlib import Path
lazy from itertools import islice
lazy from tempfile import TemporaryDirectory

import click

from milter_nb.cli import options, terminal
from milter_nb.config import load_settings
from milter_nb.errors import SourceError
lazy from milter_nb.cli.explanation import print_explanation
lazy from milter_nb.cli.inspect import open_scorer
lazy from milter_nb.cli.train import open_observer
lazy from milter_nb.compilation.compiler import fill_writable_cache
lazy from milter_nb.config import Settings
lazy from milter_nb.message.summary import summarize_message
lazy from milter_nb.milter.client import build_commands
lazy from milter_nb.samples import generate_sample_mail
lazy from milter_nb.server.address import request_headers
lazy from milter_nb.server.launch import run_private_milter
lazy from milter_nb.training.run import TrainingRequest, run_training

_SAMPLE_COUNT = 300
_MAX_MESSAGES_PER_CLASS = 5000
_HOLDOUT_COUNT = 3
# As stored after the milter saw a loopback client. Otherwise the message's own Received field would count as
# its connection, and the explanation would have another score than the milter's.
_DELIVERY_FIELDS = (
    b"Return-Path: <>\nX-Spam-Status: No, verdict=ham\n"
    b"Received: from localhost (localhost [127.0.0.1]) by localhost (Postfix) with ESMTP\n"
)


@click.command(cls=options.MultiPathCommand)
@options.spam
@options.ham
def demo(spam: tuple[str, ...], ham: tuple[str, ...]) -> None:
    """Train and filter in a temporary directory.

    It trains a database, starts the milter, and passes unseen mail through it. It uses model-written sample
    mail, or up to 5,000 each of your own spam and ham. Nothing is kept.
    """
    if bool(spam) != bool(ham):
        raise click.UsageError("give both --spam and --ham, or neither.")
    with TemporaryDirectory(prefix="milter-nb-") as directory:
        _run_demo(Path(directory), {"spam": spam, "ham": ham})


def _run_demo(directory: Path, paths: dict[str, tuple[str, ...]]) -> None:
    config = directory / "config.toml"
    config.write_text("min_lessons = 1\ndkim = false\n")
    settings = load_settings(str(config), db=str(directory / "db"))
    holdout = {label: _split_messages(label, paths[label], directory / label) for label in paths}
    counts = " and ".join(f"{len([*(directory / label).iterdir()])} {label}" for label in paths)
    fill_writable_cache()
    terminal.print_paragraph(f"Learning {counts}.")
    with open_observer() as observer:
        run_training(TrainingRequest([str(directory / "spam")], [str(directory / "ham")]), settings, observer)

    with run_private_milter(directory, "--config", str(config), "--db", settings.db) as (address, _):
        click.echo("The milter is listening. These messages were not among the lessons:")
        for label, messages in holdout.items():
            for raw in messages:
                terminal.print_paragraph()
                terminal.print_paragraph(
                    f"{label}: {terminal.truncate_text(summarize_message(raw).subject, 74)}", bold=True
                )
                for name, value in request_headers(address, build_commands(raw)).items():
                    terminal.print_paragraph(value, f"  {name}: ")
    click.secho("\nWhy the first message scored as it did:\n", bold=True)
    delivered = _DELIVERY_FIELDS + holdout["spam"][0]
    print_explanation(delivered, open_scorer(settings).explain(delivered))


def _split_messages(label: str, paths: tuple[str, ...], output_directory: Path) -> list[bytes]:
    """Write the training messages for `label` into `output_directory`, and return the holdout messages."""
    user_messages = (mail.raw for mail in options.iter_mail(paths, Settings(), ham=label == "ham"))
    messages = (
        [*dict.fromkeys(islice(user_messages, _MAX_MESSAGES_PER_CLASS))]
        if paths
        else generate_sample_mail(label == "spam", _SAMPLE_COUNT)
    )
    if len(messages) < 2:
        raise SourceError(
            f"--{label} has {len(messages)} messages. Give at least two, and better some hundreds."
        )
    training_count = len(messages) - min(_HOLDOUT_COUNT, len(messages) // 2)
    output_directory.mkdir()
    for index, raw in enumerate(messages[:training_count]):
        (output_directory / f"{index}.eml").write_bytes(raw)
    return messages[training_count:]
