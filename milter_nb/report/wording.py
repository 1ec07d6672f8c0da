"""Formats a report as sentences and rows, for both the terminal and the HTML page."""

from milter_nb.escaping import escape_unprintable
from milter_nb.report.figures import Counts, Report, SuspectLogin

HEADINGS = ["Day", "Scored", "Flagged", "Unsure", "Unscored", "Rescued", "Junked", "Sent", "As spam"]
LEGEND = (
    "Rescued counts false positives that users moved out of Junk, and junked counts missed spam that they "
    "moved into it. Errors that nobody corrected are not counted. Sent is mail from authenticated users."
)
EMPTY_REPORT = "No mail was counted in these days. If some arrived, run `milter-nb doctor`."
REMEDY = "If it is not the user's own mail, change the password and check the mail queue."


def format_row(label: object, counts: Counts) -> list[str]:
    return [str(label), *(f"{count:,}" for count in counts)]


def format_percent(count: int, total: int) -> str:
    """Format `count` as a percentage of `total`, capped at 100.

    Moves are counted on the day they are made, so `count` can exceed `total`.
    """
    percent = 100 * count / max(total, count, 1)
    return f"{percent:.{0 if percent in (0, 100) else 2 if percent < 1 or percent > 99 else 1}f}%"


def format_false_positive_rate(total: Counts) -> str:
    ham_count = max(total.scored - total.flagged - total.junked, 0) + total.rescued
    return f"{format_percent(total.rescued, ham_count)} of legitimate mail"


def format_false_negative_rate(total: Counts) -> str:
    return f"{format_percent(total.junked, max(total.flagged - total.rescued, 0) + total.junked)} of spam"


def format_summary(report: Report) -> str:
    total = report.total
    if not any(total):
        return EMPTY_REPORT
    text = (
        f"Flagged {total.flagged:,} of {total.scored:,} scored. Users rescued {total.rescued:,} "
        f"({format_false_positive_rate(total)}) and junked {total.junked:,} "
        f"({format_false_negative_rate(total)})."
    )
    if total.unscored:
        text += f" {total.unscored:,} went through unscored: `milter-nb doctor` says whether that goes on."
    return text


def format_alert(suspect: SuspectLogin) -> str:
    text = f"has suddenly sent spam: {suspect.spam:,} of {suspect.sent:,} messages since {suspect.since}."
    if suspect.login is None:
        return f"A login {text} For its name, repeat this with sudo, or look for login= in the milter's log."
    return f"{escape_unprintable(suspect.login)} {text}"
