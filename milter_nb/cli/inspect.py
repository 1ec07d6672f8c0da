"""The commands that look at mail without the network: `score`, `explain` and `features`."""

import json
import sys
from itertools import islice
from typing import Any

import click

from milter_nb.cli import options, terminal
from milter_nb.config import Settings, load_settings
from milter_nb.errors import SourceError
from milter_nb.escaping import escape_unprintable
from milter_nb.owners import OwnerResolver
lazy from milter_nb.cli import delivered
lazy from milter_nb.cli.explanation import print_explanation
lazy from milter_nb.features.extractor import FEATURE_CONFIGS, Extractor
lazy from milter_nb.message.reader import Reader
lazy from milter_nb.scoring.scorer import Scorer
lazy from milter_nb.scoring.verdict import Verdict
lazy from milter_nb.sources import Mail


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=options.PATH)
@options.user
@options.as_json
@options.db
@options.config
def score(paths: tuple[str, ...], user: str, as_json: bool, config: str | None, db: str | None) -> None:
    """Score mail.

    PATH is a message, a folder of them, a Maildir, an mbox, or - for standard input.
    """
    settings = load_settings(config, db=db)
    scorer, owner = open_scorer(settings), user and OwnerResolver(settings).get_owner(user)
    is_terminal = sys.stdout.isatty()
    for mail in options.iter_mail(paths, settings):
        verdict = scorer.score(mail.raw, owner)
        if as_json:
            print(json.dumps({"source": mail.source} | _serialize_verdict(verdict)))
        elif is_terminal:
            terminal.print_path(mail.source, _format_columns(verdict))
        else:  # Scripts expect one line per message.
            print(_format_columns(verdict) + escape_unprintable(mail.source))


@click.command()
@click.argument("path", type=options.PATH, required=False)
@click.option("--queue-id", metavar="ID", help="Find the message that the mail log has under this id.")
@options.user
@options.as_json
@options.db
@options.config
def explain(
    path: str | None, queue_id: str | None, user: str, as_json: bool, config: str | None, db: str | None
) -> None:
    """Show why one message got its score.

    With --queue-id, the message is looked up in PATH, or else in the users' mailboxes, and is scored for
    the user whose mailbox holds it.
    """
    settings = load_settings(config, db=db)
    if queue_id is not None:
        mail, user = delivered.find_delivered_message(
            delivered.parse_queue_id(queue_id), path, user, settings
        )
    elif path is None:
        raise click.UsageError("name a message, or give --queue-id.")
    else:
        mail = _read_single_message(path, settings)
    explanation = open_scorer(settings).explain(mail.raw, user and OwnerResolver(settings).get_owner(user))
    delivery_verdict = delivered.parse_delivery_verdict(mail.raw, settings)
    if as_json:
        strongest_first = sorted(explanation.weights.items(), key=lambda item: -abs(item[1]))
        features = [
            {"field": field, "feature": name, "weight": weight} for (field, name), weight in strongest_first
        ]
        causes = [cause._asdict() for cause in explanation.causes]
        details = {
            "bias": explanation.bias,
            "features": features,
            "causes": causes,
            "remarks": explanation.remarks,
        }
        context = {
            "source": mail.source,
            "delivered": delivery_verdict and _serialize_verdict(delivery_verdict),
        }
        print(json.dumps(_serialize_verdict(explanation.verdict) | details | context))
    else:
        print_explanation(mail.raw, explanation, delivery_verdict, mail.source if queue_id else "", user)


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=options.PATH)
@click.option(
    "--grams", is_flag=True, help="Include the 4-grams and structural feature pairs, which are numerous."
)
@options.config
def features(paths: tuple[str, ...], grams: bool, config: str | None) -> None:
    """List the features of each message.

    Each line has a field, a tab and the feature.
    """
    settings = load_settings(config)
    # Deduplicate by name instead of by hash, so that a hash collision hides no feature.
    reader, extractor = (
        Reader(),
        Extractor(FEATURE_CONFIGS["fused"]._replace(counts_repeats=True), settings.phrases),
    )
    for mail in options.iter_mail(paths, settings):
        names = dict.fromkeys(extractor.extract_with_names(reader.read_stored(mail.raw).excerpt)[2])
        selected = (name for name in names if grams or not name.field.endswith(("-gram", "fact-pair")))
        print(
            "".join(f"{escape_unprintable(field)}\t{escape_unprintable(name)}\n" for field, name in selected),
            end="",
        )


def open_scorer(settings: Settings) -> Scorer:
    scorer = Scorer(settings, terminal.print_warning)
    if not scorer.refresh():
        terminal.print_warning(
            f"Nothing is learned in {settings.db}. Run milter-nb-train, or name another with --db."
        )
    return scorer


def _read_single_message(path: str, settings: Settings) -> Mail:
    messages = list(islice(options.iter_mail([path], settings), 2))
    if len(messages) != 1:
        raise SourceError(
            f"{path} holds {'several messages' if messages else 'no mail'}. Name a single message."
        )
    return messages[0]


def _format_columns(verdict: Verdict) -> str:
    if verdict.score is None:
        return f"unscored {verdict.reason:>16}  "
    return f"{verdict.name:8} {verdict.probability:.4f} {verdict.score:9.3f}  "


def _serialize_verdict(verdict: Verdict) -> dict[str, Any]:
    numbers = {} if verdict.score is None else {"probability": verdict.probability, "score": verdict.score}
    remarks = {"reason": verdict.reason, "limit": verdict.limit}
    return {"verdict": verdict.name} | numbers | {name: value for name, value in remarks.items() if value}
