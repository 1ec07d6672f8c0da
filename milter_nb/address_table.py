"""Finds the mailboxes that an envelope recipient reaches, in `setup`'s copy of Postfix's tables.

The lookup order is that of virtual(5) and aliases(5). A message's own X-Original-To or Received field is no
substitute, because a user can upload a message with any header.
"""

import json
import re
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from milter_nb.config import read_text
from milter_nb.errors import ConfigError

_MAX_EXPANSION = 200  # Addresses visited for one recipient. Each mailbox costs lookups in every message.
_NO_EXTENSION = re.compile(r"mailer-daemon|double-bounce|owner-.*|.*-request")


class AddressTable(NamedTuple):
    """Postfix's address settings. All addresses and domains are in the form of `encode_address`."""

    delimiters: str  # recipient_delimiter.
    origin: str  # myorigin.
    local_domains: list[str]  # mydestination.
    login_domains: list[str]  # The domains at which a mailbox's login is its local part.
    mailboxes: Collection[str]  # Addresses and logins that are known to have a mailbox of their own.
    virtual_aliases: dict[str, list[str]]
    local_aliases: dict[str, list[str]]

    def format_json(self) -> str:
        return json.dumps(self._asdict(), indent=1, sort_keys=True) + "\n"

    def find_mailboxes(self, address: str) -> list[list[str]]:
        """Return the address and any login of each mailbox that `address` reaches. A large list has none."""
        visited, mailboxes = [address], []
        for current in visited:
            targets = self._find_virtual_targets(current) or [current]
            if current in targets:  # An alias that includes itself is also delivered.
                local_targets, mailbox_names = self._resolve_delivery(current)
                targets += local_targets
                mailboxes += [mailbox_names] if mailbox_names else []
            visited += [target for target in dict.fromkeys(targets[:_MAX_EXPANSION]) if target not in visited]
            if len(visited) > _MAX_EXPANSION or len(targets) > _MAX_EXPANSION:
                return []
        return mailboxes

    def _find_virtual_targets(self, address: str) -> list[str]:
        local_part, _, domain = address.partition("@")
        user = self._strip_extension(local_part)
        keys = [address, f"{user}@{domain}"]
        if domain == self.origin or domain in self.local_domains:
            keys += [local_part, user]
        for key in (*keys, f"@{domain}"):
            if targets := self.virtual_aliases.get(key):
                return [local_part + target if target[0] == "@" else target for target in targets]
        return []

    def _resolve_delivery(self, address: str) -> tuple[list[str], list[str]]:
        """Return the addresses to which local aliases forward `address`, and the names of its mailbox."""
        local_part, _, domain = address.partition("@")
        has_login = domain in self.login_domains
        is_mailbox = address in self.mailboxes or (has_login and local_part in self.mailboxes)
        user = local_part if is_mailbox else self._strip_extension(local_part)
        names = [f"{user}@{domain}", user] if has_login else [f"{user}@{domain}"]
        for key in (local_part, user) if domain in self.local_domains else ():
            if (targets := self.local_aliases.get(key)) is not None:
                return targets, names if f"{key}@{self.origin}" in targets else []
        return [], names

    def _strip_extension(self, local_part: str) -> str:
        if _NO_EXTENSION.fullmatch(local_part):
            return local_part
        indices = [local_part.find(delimiter) for delimiter in self.delimiters if delimiter in local_part]
        return local_part[: min(indices, default=None)] or local_part


def read_address_table(file: str | None) -> AddressTable:
    """Return the table in `file`, or an empty table if `file` is None."""
    if not file:
        return AddressTable("", "", [], [], [], {}, {})
    try:
        return _parse_table(read_text(Path(file)))
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{file} is damaged. Delete it, and run `milter-nb setup --write`.") from error


@lru_cache(1)  # A command creates many resolvers.
def _parse_table(text: str) -> AddressTable:
    return AddressTable(**json.loads(text))
