"""The `relay` command."""

from importlib.util import find_spec

import click

from milter_nb.cli import options
from milter_nb.config import load_settings
from milter_nb.errors import ConfigError
from milter_nb.escaping import escape_unprintable
lazy from milter_nb.replication.service import run_relay


@click.command()
@options.db
@options.config
def relay(config: str | None, db: str | None) -> None:
    """Share lessons between hosts, through Valkey or Redis.

    It runs until it is stopped. A member sends its lessons and follows the published table. The one
    trainer learns them and publishes it. All share their correspondents. The settings redis_url and
    redis_role name the server and this host's role.
    """
    settings = load_settings(config, db=db)
    if not settings.redis_url:
        raise ConfigError("redis_url is not set. Set it in the settings file. One host needs no relay.")
    if not find_spec("redis"):
        raise ConfigError("the relay needs redis-py. In milter-nb's checkout, run `pip install '.[redis]'`.")
    run_relay(
        settings, lambda line: click.echo(escape_unprintable(line), err=True)
    )  # For the journal, so not wrapped.
