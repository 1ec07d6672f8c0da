"""Checks that each user's sender rules apply to that user's addresses, and to no other user's."""

from collections.abc import Iterator

from milter_nb.address_table import read_address_table
from milter_nb.config import Settings
from milter_nb.doctor.findings import Finding, make_ok, make_warning
from milter_nb.errors import SourceError
from milter_nb.host.dovecot import find_program
from milter_nb.host.postfix import Postconf
from milter_nb.install.addresses import AddressImport
from milter_nb.owners import OwnerResolver
from milter_nb.sources.scan import find_user_folders

_MAX_NAMES = 5


def check_address_file(
    settings: Settings, postfix_directory: str | None, dovecot_file: str | None
) -> Iterator[Finding]:
    if not find_program("postconf"):  # `check_postfix` reports it.
        return
    current = AddressImport(Postconf(postfix_directory), dovecot_file, settings)
    for table_name, cause in current.skipped_tables.items():
        text = f"setup cannot copy Postfix's table {table_name}: {cause}."
        if settings.owner_map:
            yield make_ok(f"{text} owner_map is set in its place.")
        else:
            yield make_warning(
                f"{text} Users' sender rules miss mail to the addresses in it, and to any catch-all.",
                "Export its aliases as `ADDRESS OWNER...` lines, and name that file in owner_map.",
            )
    table = current.table
    if settings.address_file and read_address_table(settings.address_file) == table:
        yield make_ok("The copy of Postfix's aliases and domains is up to date.")
    elif settings.address_file or table.virtual_aliases or table.login_domains or table.delimiters.strip("+"):
        yield make_warning(
            "The copy of Postfix's aliases, domains and recipient_delimiter is "
            f"{'out of date' if settings.address_file else 'missing'}, so users' sender rules may miss mail.",
            "Run `milter-nb setup --write`, and `systemctl reload milter-nb`.",
        )


def check_users(settings: Settings) -> Iterator[Finding]:
    resolver = OwnerResolver(settings)
    folders = (result for result in find_user_folders(settings) if not isinstance(result, SourceError))
    users = sorted({resolver.get_owner(folder.user) for folder in folders})
    table = read_address_table(settings.address_file)
    logins = [user for user in users if "@" not in user]
    if logins and not table.login_domains:
        yield make_warning(
            f"No address is known for the logins {_format_names(logins)}, so their rescues do not apply.",
            "Set owner_domain, or write `LOGIN ADDRESS` lines in owner_map.",
        )
    known_users = set(users)
    overlaps = [
        f"{owner} to {user}"
        for user in users
        if "@" in user and not resolver.is_listed(user)
        for owner in resolver.resolve_recipient(user).owners
        if owner in known_users and owner.partition("@")[0] != user.partition("@")[0]
    ]
    if overlaps:
        yield make_warning(
            "A catch-all, an alias or recipient_delimiter applies one user's sender rules to another: "
            f"{_format_names(overlaps)}.",
            "Run `milter-nb setup --write`. "
            "If this stays, map the second user's address to itself in owner_map.",
        )


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - _MAX_NAMES
    return ", ".join(names[:_MAX_NAMES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
