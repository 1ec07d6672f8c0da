"""Builds the address table from the settings and lookup tables of Postfix and Dovecot."""

import pwd
import re
from contextlib import suppress
from pathlib import Path

from milter_nb.address_table import AddressTable
from milter_nb.config import Settings, read_text
from milter_nb.domain_names import encode_address
from milter_nb.host.dovecot import read_doveconf
from milter_nb.host.postfix import Postconf, TableError, split_list

_USER_UIDS = range(1000, 60_000)  # UID_MIN to UID_MAX, by default.
_TARGET = re.compile(r'(?:"[^"]*"|[^\s,"])+')
_LOCAL_PART_FORMAT = re.compile(r"%L?n|%L?\{(?:user *\| *(?:lower *\| *)?)?username(?: *\| *lower)? *\}")


class AddressImport:
    """The `table` for `postfix` and the Dovecot configuration in `dovecot_file`.

    `skipped_tables` maps each alias or domain table that could not be copied to the cause.
    """

    def __init__(self, postfix: Postconf, dovecot_file: str | None, settings: Settings) -> None:
        self._postfix = postfix
        self.skipped_tables: dict[str, str] = {}
        self._origin = _read_origin(postfix.main["myorigin"])
        virtual_aliases = self._read_aliases("virtual_alias_maps")
        if self.skipped_tables:  # A skipped table may exempt users from a catch-all.
            virtual_aliases = {key: value for key, value in virtual_aliases.items() if key[0] != "@"}
        local_domains = self._read_domains("mydestination")
        virtual_domains = (
            self._read_domains("virtual_mailbox_domains") if _strips_domain(dovecot_file) else []
        )
        delimiters = postfix.main["recipient_delimiter"]
        # Only the names that affect a lookup, so that a new user does not outdate the copy.
        mailboxes = [
            name
            for name in self._list_mailboxes()
            if settings.owner_map or set(delimiters) & set(name.partition("@")[0])
        ]
        self.table = AddressTable(
            delimiters,
            self._origin,
            local_domains,
            sorted({*local_domains, *virtual_domains}),
            mailboxes,
            virtual_aliases,
            self._read_aliases("alias_maps") if local_domains else {},
        )

    def _read_table(self, table: str) -> dict[str, str]:
        try:
            return self._postfix.read_table(table)
        except TableError as error:
            if table != "nis:mail.aliases":  # In Postfix's default, whether or not the host uses NIS.
                self.skipped_tables[table] = str(error)
            return {}

    def _read_aliases(self, setting: str) -> dict[str, list[str]]:
        aliases: dict[str, list[str]] = {}
        for table in split_list(self._postfix.main[setting]):
            for key, value in self._read_table(table).items():
                if key.strip("@") and not key.startswith("YP_"):  # postalias adds these markers.
                    aliases.setdefault(encode_address(key), self._parse_targets(value))
        return aliases

    def _parse_targets(self, value: str) -> list[str]:
        """Return the addresses in the alias `value`, without commands, files and :include: lists."""
        targets = (target.replace('"', "").lstrip("\\") for target in _TARGET.findall(value))
        return [
            encode_address(target if "@" in target else f"{target}@{self._origin}")
            for target in targets
            if target and target[0] not in "|/:"
        ]

    def _read_domains(self, setting: str) -> list[str]:
        domains = []
        for item in split_list(self._postfix.main[setting]):
            if item.startswith("/"):
                domains += split_list(re.sub(r"(?m)^\s*#.*", "", read_text(Path(item))))
            else:
                domains += self._read_table(item) if ":" in item else [item]
        return sorted({encode_address(f"@{domain}")[1:] for domain in domains if "@" not in domain})

    def _list_mailboxes(self) -> list[str]:
        names = [account.pw_name for account in pwd.getpwall() if account.pw_uid in _USER_UIDS]
        for table in split_list(self._postfix.main["virtual_mailbox_maps"]):
            with suppress(TableError):  # `doctor` names the users for whom this matters.
                names += self._postfix.read_table(table)
        return sorted({*map(encode_address, names)})


def _read_origin(myorigin: str) -> str:
    """Return the domain `myorigin`. On Debian it may name a file, such as /etc/mailname."""
    domain = read_text(Path(myorigin)).partition("\n")[0].strip() if myorigin.startswith("/") else myorigin
    return encode_address(f"@{domain}")[1:]


def _strips_domain(dovecot_file: str | None) -> bool:
    """Return whether Dovecot delivers to the user that the local part names, whatever the domain."""
    dovecot = read_doveconf(dovecot_file, without="milter-nb")
    return dovecot is not None and bool(
        _LOCAL_PART_FORMAT.fullmatch(
            dovecot.get("protocol lmtp", "auth_username_format") or dovecot.get("auth_username_format")
        )
    )
