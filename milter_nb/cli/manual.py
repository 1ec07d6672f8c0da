"""Makes manual pages and shell completion from the commands' own help."""

import inspect
from collections.abc import Iterator

import click
from click.shell_completion import BashComplete, ZshComplete

from milter_nb import __version__
from milter_nb.config import DEFAULT_FILE
from milter_nb.install.templates import SHARE_DIRECTORY, RenderedFile

SHELLS = {"bash": BashComplete, "zsh": ZshComplete}


def generate_manual_files(commands: list[click.Command]) -> Iterator[RenderedFile]:
    """Yield the manual page and completion scripts of both `commands`, which refer to each other."""
    for command, other in zip(commands, commands[::-1], strict=True):
        name = command.name
        yield RenderedFile(
            f"{name}.1", f"{SHARE_DIRECTORY}/man/man1/{name}.1", render_manual_page(command, str(other.name))
        )
        yield RenderedFile(
            f"{name}.bash",
            f"{SHARE_DIRECTORY}/bash-completion/completions/{name}",
            render_completion(command, "bash"),
        )
        yield RenderedFile(
            f"{name}.zsh", f"{SHARE_DIRECTORY}/zsh/site-functions/_{name}", render_completion(command, "zsh")
        )


def render_completion(command: click.Command, shell: str) -> str:
    name = str(command.name)
    return SHELLS[shell](command, {}, name, f"_{name}_COMPLETE".replace("-", "_").upper()).source()


def render_manual_page(command: click.Command, see_also: str) -> str:
    context = click.Context(command, info_name=command.name, **command.context_settings)
    lines = [
        f'.TH {str(command.name).upper()} 1 "" "milter-nb {__version__}"',
        ".nh\n.ad l\n.SH NAME",
        _escape_roff(f"{command.name} - {command.get_short_help_str(100)}"),
        ".SH SYNOPSIS",
        _format_usage(context),
        ".SH DESCRIPTION",
        *_format_description(context),
    ]
    if isinstance(command, click.Group):
        lines.append(".SH COMMANDS")
        for name, subcommand in sorted(command.commands.items()):
            subcontext = click.Context(subcommand, context, name)
            lines += [f".SS {_format_usage(subcontext)}", *_format_description(subcontext)]
    lines += [".SH EXIT STATUS", "0 when done, 1 on failure, 2 on wrong usage."]
    lines += [
        ".SH FILES",
        _escape_roff(str(DEFAULT_FILE)),
        ".SH SEE ALSO",
        f".BR {_escape_roff(see_also)} (1)",
        "",
    ]
    return "\n".join(lines)


def _format_usage(context: click.Context) -> str:
    return _escape_roff(" ".join([context.command_path, *context.command.collect_usage_pieces(context)]))


def _format_description(context: click.Context) -> list[str]:
    paragraphs = inspect.cleandoc(context.command.help or "").split("\n\n")
    lines = [f".PP\n{_escape_roff(paragraph)}" for paragraph in paragraphs]
    for parameter in context.command.params:
        if isinstance(parameter, click.Option) and (record := parameter.get_help_record(context)):
            lines.append(f".TP\n\\fB{_escape_roff(record[0])}\\fR\n{_escape_roff(record[1])}")
    return lines


def _escape_roff(text: str) -> str:
    """Return `text` as one escaped line that roff cannot interpret as a request."""
    return "\\&" + " ".join(text.replace("\b", "").split()).replace("\\", "\\e").replace("-", "\\-")
