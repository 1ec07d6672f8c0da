"""Maps an address or a login name to the owner of a set of training examples."""

from itertools import chain
from pathlib import Path
from typing import NamedTuple

from milter_nb.address_table import read_address_table
from milter_nb.config import Settings, read_text
from milter_nb.domain_names import encode_address, fold_domain, list_spellings
from milter_nb.errors import ConfigError

SHARED_OWNER = ""  # The owner of training examples that belong to the whole site.


class Recipient(NamedTuple):
    """An envelope `address`, and the `owners` of the mailboxes that it reaches.

    An alias may have several. So may one mailbox, whose user can be known by a login and by an address.
    """

    address: str
    owners: tuple[str, ...]
    mailboxes: tuple[tuple[str, ...], ...] = ()  # `owners` grouped by mailbox. Empty if each has its own.

    def list_mailboxes(self) -> tuple[tuple[str, ...], ...]:
        """Return the owner names of each mailbox."""
        return self.mailboxes or tuple((owner,) for owner in self.owners)


class OwnerResolver:
    """Applies `owner_domain`, `address_file` and the `owner_map` file, whose lines are `ADDRESS OWNER...`."""

    def __init__(self, settings: Settings) -> None:
        self._domain = settings.owner_domain
        self._aliases: dict[str, list[str]] = {}  # The key of a catch-all is `@domain`.
        if settings.owner_map:
            self._read_map(Path(settings.owner_map))
        table = read_address_table(settings.address_file)
        self._table = table._replace(
            mailboxes={*table.mailboxes, *map(encode_address, self.get_mapped_owners())}
        )

    def get_owner(self, address: str) -> str:
        """Return the name under which the user `address` is stored: lower case, no +extension.

        Only an `owner_map` entry with one owner renames a user. Postfix's tables and catch-alls do not, so
        stored owner ids outlast a change to them, and no user acts as another.
        """
        normalized = self._normalize_address(address)
        owners = self._aliases.get(normalized, ())
        return owners[0] if len(owners) == 1 and not normalized.startswith("@") else normalized

    def resolve_recipient(self, address: str) -> Recipient:
        """Return the envelope recipient `address` with each name that its users may be stored under."""
        deliveries = self._expand_address(address.strip().strip("<>"))
        is_listed = any(self.is_listed(name) for names in deliveries for name in names)
        mailboxes = []
        for names in deliveries:
            mapped_owners = (
                [owner for name in names for owner in self._find_mapped_owners(name)]
                if is_listed
                else self._find_catch_all_owners(names[0])
            )
            targets = [target for owner in mapped_owners for target in self._expand_address(owner)]
            for target in targets or [[]]:
                # An owner in the map is stored as written, even if another line maps it further.
                owners = [*map(self.get_owner, names + target), *target[:1]]
                mailboxes.append(tuple(dict.fromkeys(chain.from_iterable(map(list_spellings, owners)))))
        all_owners = tuple(dict.fromkeys(chain.from_iterable(mailboxes)))
        return Recipient(address, all_owners, tuple(dict.fromkeys(mailboxes)) if all_owners[1:] else ())

    def is_listed(self, name: str) -> bool:
        """Return whether `owner_map` or `address_file` has an entry for the address or login `name`."""
        key = encode_address(name)
        return (
            key in self._table.mailboxes
            or key in self._table.virtual_aliases
            or bool(self._find_mapped_owners(name))
        )

    def get_mapped_owners(self) -> set[str]:
        """Return the owners that appear in `owner_map`."""
        return {owner for owners in self._aliases.values() for owner in owners if not owner.startswith("@")}

    def _expand_address(self, address: str) -> list[list[str]]:
        """Return the names of each mailbox to which Postfix delivers `address`, starting with `address`."""
        mailboxes = self._table.find_mailboxes(encode_address(address)) if "@" in address else []
        return [[*map(self._normalize_address, [address, *names])] for names in mailboxes or [[]]]

    def _find_catch_all_owners(self, address: str) -> list[str]:
        local_part, _, domain = address.partition("@")
        owners = self._find_mapped_owners(f"@{domain}")
        return [local_part + owner if owner.startswith("@") else owner for owner in owners]

    def _find_mapped_owners(self, name: str) -> list[str]:
        return [owner for spelling in list_spellings(name) for owner in self._aliases.get(spelling, ())]

    def _normalize_address(self, address: str) -> str:
        local_part, _, domain = address.strip().strip("<>").partition("@")
        local_part = (local_part.partition("+")[0] or local_part).casefold()
        domain = fold_domain(domain or self._domain or "")
        return f"{local_part}@{domain}" if domain else local_part

    def _read_map(self, path: Path) -> None:
        for line_number, line in enumerate(read_text(path).splitlines(), 1):
            if not (words := line.partition("#")[0].replace(",", " ").split()):
                continue
            address, *owners = (self._normalize_address(word.removesuffix(":")) for word in words)
            if not owners:
                raise ConfigError(f"{path}, line {line_number}: write an address, and then its owners.")
            if not address.startswith("@") and any(owner.startswith("@") for owner in owners):
                raise ConfigError(
                    f"{path}, line {line_number}: only an @domain can map to an @domain. "
                    f"Write the full address of each owner of {address}."
                )
            self._aliases[address] = [*dict.fromkeys([*self._aliases.get(address, ()), *owners])]
