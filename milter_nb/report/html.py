"""Writes HTML pages without scripts or external resources. `render_tag` escapes all text."""

from collections.abc import Mapping, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from milter_nb import __version__
from milter_nb.errors import MilterNbError
from milter_nb.report.svg import Plot

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
)


class Section(NamedTuple):
    """A table of `rows`, with a `title` above and a `note` below."""

    title: str
    rows: Sequence[Sequence[str]]  # The first holds the headings.
    note: str


class Chart(NamedTuple):
    """A `plot` and its `legend`, with a `title` above and a `note` below."""

    title: str
    legend: Mapping[str, str]  # CSS class -> label.
    plot: Plot
    note: str


def write_page(path: Path, title: str, introduction: str, parts: Sequence[str], caution: str) -> None:
    """Atomically write the HTML fragments `parts` to `path`, with `caution` in the footer.

    The mode is 0600, because the page may quote mail or name users.
    """
    style = files(__name__).joinpath("page.css").read_text(encoding="utf-8")
    page = f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
{render_tag("title", title)}
<style>{style}</style>
<main>
<header>{render_tag("h1", title)}{render_tag("p", introduction)}</header>
{"".join(parts)}
{render_tag("footer", f"Made by milter-nb {__version__}. {caution}")}
</main>
</html>
"""
    try:
        with TemporaryDirectory(dir=path.parent) as directory:
            temporary_path = Path(directory, "draft")
            temporary_path.write_text(page, encoding="utf-8")
            temporary_path.chmod(0o600)
            temporary_path.replace(path)
    except OSError as error:
        raise MilterNbError(f"cannot write {path}: {error.strerror}. Name another file.") from error


def render_tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"


def render_card(title: str, content: str, note: str, style: str = "") -> str:
    return f'<section class="{style}">{render_tag("h2", title)}{content}{render_tag("p", note)}</section>\n'


def render_table_card(section: Section, style: str = "wide") -> str:
    rows = "".join(
        f"<tr>{''.join(render_tag('td' if index else 'th', cell) for cell in row)}</tr>"
        for index, row in enumerate(section.rows)
    )
    return render_card(section.title, f"<table>{rows}</table>", section.note, style)


def render_chart_card(chart: Chart, style: str = "") -> str:
    legend = "".join(
        f'<li class="{css_class}">{render_tag("span", name)}</li>' for css_class, name in chart.legend.items()
    )
    return render_card(chart.title, f"<ul>{legend}</ul>{chart.plot.render_svg()}", chart.note, style)
