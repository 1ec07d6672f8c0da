"""The `setup` command."""

from collections.abc import Callable

import click

from milter_nb.cli import options
from milter_nb.errors import ConfigError
lazy from milter_nb.cli.installer import Installer

type _Decorator = Callable[[Callable[..., None]], Callable[..., None]]

postfix_config: _Decorator = click.option(
    "--postfix-config", type=options.PATH, metavar="DIR", help="The directory that holds main.cf."
)
dovecot_config: _Decorator = click.option(
    "--dovecot-config", type=options.PATH, metavar="FILE", help="Dovecot's dovecot.conf."
)


@click.command()
@click.option(
    "--write", is_flag=True, help="Write the files, compile, and print the commands that come next."
)
@click.option("--remove", is_flag=True, help="Remove the files, except those still in use or edited.")
@click.option("--print", "name", metavar="NAME", help="Print one file.")
@click.option("--header-prefix", metavar="PREFIX", help="Such as X-NB-, to run beside another filter.")
@click.option(
    "--filing/--no-filing",
    default=None,
    help="Whether Dovecot moves flagged mail to Junk. The choice is saved.",
)
@click.option(
    "--unsure/--no-unsure",
    default=None,
    help="Whether Dovecot moves unsure mail to a folder named Unsure. The choice is saved.",
)
@click.option("--root", type=options.PATH, default="/", metavar="DIR", help="Work under DIR, in place of /.")
@postfix_config
@dovecot_config
def setup(
    write: bool,
    remove: bool,
    name: str | None,
    header_prefix: str | None,
    filing: bool | None,
    unsure: bool | None,
    root: str,
    postfix_config: str | None,
    dovecot_config: str | None,
) -> None:
    """List, print, write or remove the system files.

    They are units, snippets, manual pages and shell completion. Paths and the header prefix are filled in
    from this installation and its settings file, the Junk folder from doveconf, and aliases and domains
    from postconf. A file that you have edited is never replaced or removed, and the settings of Postfix and
    Dovecot are left to you.
    """
    if write + remove + bool(name) > 1:
        raise click.UsageError("give only one of --write, --remove and --print.")
    try:
        main_command = click.get_current_context().find_root().command
        installer = Installer(
            main_command, root, header_prefix, filing, unsure, postfix_config, dovecot_config
        )
        if write:
            installer.write_files()
        elif remove:
            installer.remove_files()
        else:
            installer.print_files(name)
    except OSError as error:
        if not error.filename:
            raise
        verb = "write" if write else "remove" if remove else "read"
        raise ConfigError(
            f"cannot {verb} {error.filename}: {error.strerror}. "
            "Repeat the command with sudo, or choose a directory with --root."
        ) from error
