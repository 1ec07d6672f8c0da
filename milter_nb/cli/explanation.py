"""Formats the explanation of a score for a terminal."""

from collections import defaultdict

from milter_nb.cli import terminal
from milter_nb.message.header_fields import Header
from milter_nb.message.summary import summarize_message
from milter_nb.scoring.verdict import Cause, Explanation, Verdict

_MAX_ROWS = 10
_LABEL_WIDTH = 14
_LOCATION_WIDTH = 16
_TEXT_WIDTH = terminal.WIDTH - _LOCATION_WIDTH - len("+1000.000    ")
_MIN_WEIGHT = 0.00005
_MAX_DETAILS = 4
_WEIGHT_PER_DETAIL = 0.5  # Each such amount of a location's weight adds one detail line.


def print_explanation(
    raw: bytes, explanation: Explanation, delivered: Verdict | None = None, source: str = "", user: str = ""
) -> None:
    """Print a summary of the message `raw` and its `explanation`.

    `delivered` is the verdict at delivery, `source` is the message's path and `user` its recipient; each is
    printed only if given.
    """
    summary, verdict = summarize_message(raw), explanation.verdict
    if source:
        terminal.print_path(source, "Found".ljust(_LABEL_WIDTH))
    for label, values in (
        ("Recipient", [user]),
        ("From", [summary.sender]),
        ("Subject", [summary.subject]),
        ("Date", [summary.date]),
        ("Route", summary.route),
        ("Attached", summary.attachments[:_MAX_ROWS]),
        ("MIME defects", summary.defects or ["none"]),
    ):
        for index, value in enumerate(filter(None, values)):
            _print_field("" if index else label, value)
    terminal.print_paragraph()
    if delivered:
        _print_field("Delivered as", _format_verdict(delivered))
    _print_field("Today" if delivered else "Verdict", _format_verdict(verdict))
    for remark in explanation.remarks:
        terminal.print_paragraph(remark, "Note".ljust(_LABEL_WIDTH), bold=True)
    if verdict.score is not None:
        terminal.print_paragraph()
        # The excerpt holds From twice (raw and decoded), and only the format of Date.
        _print_causes(explanation, {"From": summary.sender, "Date": _get_raw_date(raw)})


def _print_field(label: str, value: str) -> None:
    """Print `label` and the untrusted `value`, truncated to about three lines."""
    width = terminal.WIDTH - _LABEL_WIDTH
    words = (terminal.truncate_text(word, width) for word in terminal.truncate_text(value, 3 * width).split())
    terminal.print_paragraph(" ".join(words).replace("`", "'"), label.ljust(_LABEL_WIDTH), bold=True)


def _format_verdict(verdict: Verdict) -> str:
    text = verdict.name
    if verdict.score is not None:
        text += f", probability {verdict.probability:.4f}, score {verdict.score:+.3f}"
    remarks = {"reason": verdict.reason, "limit": verdict.limit}
    return text + "".join(f", {name}={value}" for name, value in remarks.items() if value)


def _get_raw_date(raw: bytes) -> str:
    return Header(raw).get_first_value(b"date").decode(errors="replace")


def _print_causes(explanation: Explanation, display_text: dict[str, str]) -> None:
    """Print a row per location in the message, with its strongest causes.

    `display_text` replaces the causes' text for the locations that it lists.
    """
    reason = explanation.verdict.reason
    rows = [("Weight", "Where", "What")]
    for location, causes in _group_by_location(explanation.causes, reason):
        first, *other_details = _format_top_causes(
            [Cause(location, display_text[location], 0)] if display_text.get(location) else causes
        )
        rows += [
            (f"{_sum_weights(causes):+.3f}", terminal.truncate_text(location, _LOCATION_WIDTH), first),
            *(("", "", detail) for detail in other_details),
        ]
    rows.append((f"{explanation.bias:+.3f}", "bias", "what every message starts with"))
    terminal.print_table(rows, ">")
    terminal.print_paragraph()
    terminal.print_paragraph("Positive weights indicate spam. The first column adds up to the score.")


def _group_by_location(causes: list[Cause], reason: str | None) -> list[tuple[str, list[Cause]]]:
    """Group `causes` by location: the rule named by `reason` first, then from spam to ham.

    Locations that do not fit in _MAX_ROWS are merged into one row.
    """
    by_location: defaultdict[str, list[Cause]] = defaultdict(list)
    for cause in causes:
        by_location[cause.place].append(cause)
    significant = [
        item for item in by_location.items() if item[0] == reason or abs(_sum_weights(item[1])) >= _MIN_WEIGHT
    ]
    ranked = sorted(significant, key=lambda item: (item[0] != reason, -abs(_sum_weights(item[1]))))
    row_count = len(ranked) if len(ranked) <= _MAX_ROWS else _MAX_ROWS - 1
    rows = sorted(ranked[:row_count], key=lambda item: (item[0] != reason, -_sum_weights(item[1])))
    others = [
        Cause("", f"{location}: {group[0].text or 'is present'}", _sum_weights(group))
        for location, group in ranked[row_count:]
    ]
    return rows + [("elsewhere", others)] * bool(others)


def _format_top_causes(causes: list[Cause]) -> list[str]:
    if len(causes) == 1:
        return [terminal.truncate_text(causes[0].text, _TEXT_WIDTH) or "is present"]
    total = _sum_weights(causes)
    ranked = sorted(causes, key=lambda cause: -cause.weight * total)
    count = 1 + min(int(abs(total) / _WEIGHT_PER_DETAIL), _MAX_DETAILS - 1)
    count += len(ranked) == count + 1
    details = [(cause.weight, cause.text) for cause in ranked[:count]]
    if rest := ranked[count:]:
        details.append((_sum_weights(rest), f"and {len(rest):,} more"))
    return [terminal.truncate_text(f"({weight:+.2f}) {text}", _TEXT_WIDTH) for weight, text in details]


def _sum_weights(causes: list[Cause]) -> float:
    return sum(cause.weight for cause in causes)
