"""Prints human-readable output: wrapped between words at 80 columns, with control characters escaped.

A word, and so a path, is never broken. Nor is a command between backticks, so that it can be pasted.
"""

import re
import sys
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import click
lazy from rich.cells import cell_len

from milter_nb.escaping import escape_unprintable

WIDTH = 80
_WORD = re.compile(r"( *)((?:`[^`]*`|[^ ])+)")  # Captures the leading spaces and the word.


def print_paragraph(text: str = "", label: str = "", *, err: bool = False, **style: Any) -> None:
    """Print `text` with a hanging indent after `label`, to standard error if `err`.

    `style` is passed to click.style, and applies to the label if there is one.
    """
    wrapped = "\n".join(wrap_text(escape_unprintable(text), label, " " * get_display_width(label)))
    styled = label.rstrip() if label else wrapped
    click.echo(click.style(styled, **style) + wrapped[len(styled) :] if style else wrapped, err=err)


def print_path(path: str, label: str) -> None:
    """Print `path` unwrapped: after `label` if it fits, and otherwise on the next line."""
    path = escape_unprintable(path)
    click.echo(label + path if get_display_width(label + path) <= WIDTH else f"{label.rstrip()}\n  {path}")


def print_warning(text: str) -> None:
    """Print `text` to standard error, with continuation lines indented."""
    click.echo("\n".join(wrap_text(escape_unprintable(text), "", "  ")), err=True)


def print_table(rows: Iterable[Sequence[str]], align: str = "", indent: str = "") -> None:
    """Print `rows` in columns. `align` has < or > for each column. A left-aligned last column wraps."""
    cells = [[escape_unprintable(cell) for cell in row] for row in rows]
    widths = [max(map(get_display_width, column)) for column in zip_longest(*cells, fillvalue="")]
    gap = " " if align.endswith(">") and len(indent) + sum(widths) + 2 * len(widths[1:]) > WIDTH else "  "
    for row in cells:
        *first, last = (
            " " * (width - get_display_width(cell)) + cell
            if alignment == ">"
            else cell + " " * (width - get_display_width(cell))
            for cell, width, alignment in zip(row, widths, align.ljust(len(widths)), strict=False)
        )
        print_paragraph(last, indent + "".join(cell + gap for cell in first))


def truncate_text(text: str, width: int) -> str:
    """Truncate untrusted `text` to one printable line of at most `width` columns."""
    text = escape_unprintable(" ".join(text[: 20 * width].split()))
    if get_display_width(text) <= width:
        return text
    text = text[:width]
    while get_display_width(text) >= width:
        text = text[:-1]
    words = text.rpartition(" ")[0]
    return (words if 2 * len(words) > len(text) else text) + "…"


def wrap_text(text: str, first_prefix: str = "", next_prefix: str = "") -> list[str]:
    """Wrap printable `text`, starting line one with `first_prefix` and the others with `next_prefix`."""
    lines = [first_prefix]
    for index, (gap, word) in enumerate(_WORD.findall(text)):
        if get_display_width(lines[-1] + gap + word) <= WIDTH or not (index or first_prefix.strip()):
            lines[-1] += gap + word
        else:  # The indent is reduced for a word that would not fit.
            lines.append(
                (next_prefix if get_display_width(next_prefix + word) <= WIDTH else next_prefix[:2]) + word
            )
    return [line.rstrip() for line in lines]


def get_display_width(text: str) -> int:
    if text.isascii():
        return len(text)
    return cell_len(text)


class _HelpFormatter(click.HelpFormatter):
    """Substitutes non-breaking hyphens, because click would wrap "milter-nb-train" at a hyphen."""

    def write_text(self, text: str) -> None:
        super().write_text(text.replace("-", "\u2011"))

    def write_dl(self, rows: Iterable[tuple[str, str]], col_max: int = 24, col_spacing: int = 2) -> None:
        super().write_dl([(term, text.replace("-", "\u2011")) for term, text in rows], col_max, col_spacing)

    def getvalue(self) -> str:
        return super().getvalue().replace("\u2011", "-")


def run_command(command: click.Command) -> None:
    """Run `command`, wrapping its help and click's errors like all other output."""
    click.Context.formatter_class = _HelpFormatter
    try:
        sys.exit(command.main(standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        if isinstance(error, click.UsageError) and error.ctx:
            click.echo(
                f"{error.ctx.get_usage()}\nTry '{error.ctx.command_path} --help' for help.\n", err=True
            )
        print_warning(f"Error: {error.format_message()}")
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit("Aborted!")
