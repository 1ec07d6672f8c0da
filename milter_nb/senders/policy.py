"""The rules that flag mail after the sender rules and before the model: DMARC, impersonation, attachments."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

from milter_nb.auth.domains import load_public_suffixes, parse_dns_name
from milter_nb.config import Settings
from milter_nb.domain_names import encode_domain
from milter_nb.errors import ConfigError
from milter_nb.escaping import escape_unprintable
from milter_nb.message import header_scanner
from milter_nb.message.header_fields import normalize_address
from milter_nb.message.reader import Message
from milter_nb.owners import Recipient
from milter_nb.senders.addresses import extract_addresses, get_domain, list_domain_suffixes
from milter_nb.senders.blocked_extensions import BlockedExtensions
from milter_nb.senders.forwarder_keys import compute_client_keys, compute_signer_keys
from milter_nb.senders.lookalikes import find_imitated_domain, index_by_skeleton, parse_author_domain
from milter_nb.senders.protected_names import ProtectedNames
from milter_nb.senders.reputation import SenderReputation
from milter_nb.senders.rules import Decision
from milter_nb.senders.sender import Sender, get_organization_domain, is_from_authenticated

_MAX_AUTHORS = 20
_DOMAIN_WILDCARD = re.compile(r"^(?:\*?@|\*?\.)")
_CAPITAL_I = ord("I")
_REASONS = ("dmarc", "impersonation", "attachment")


class PolicyRules:
    """The flagging rules. The caller refreshes `reputation`. Raises ConfigError for an invalid setting."""

    def __init__(self, settings: Settings, reputation: SenderReputation) -> None:
        self._enforces_dmarc = settings.enforce_dmarc
        self._names = ProtectedNames(settings.protected_names) if settings.protected_names else None
        self._protected_domains = frozenset(map(_parse_protected_domain, settings.protected_domains))
        self._blocked_extensions = BlockedExtensions(settings.blocked_extensions)
        self._owner_domain = encode_domain((settings.owner_domain or "").encode())
        self._reputation = reputation
        self._get_site_domains = lru_cache(64)(self._index_site_domains)
        load_public_suffixes()  # Before the milter forks, so that no message waits for it.

    def apply_rules(
        self, message: Message, parse_sender: Callable[[Message], Sender], recipients: Sequence[Recipient]
    ) -> Decision | None:
        """Return the decision of the first rule that flags `message`, or None."""
        if message.authentication.policy and (description := self._check_dmarc(message)):
            return Decision("dmarc", True, description)
        if description := self._check_impersonation(message, parse_sender, recipients):
            return Decision("impersonation", True, description)
        if message.named_parts and (name := self._blocked_extensions.find_filename(message)):
            return Decision(
                "attachment", True, f'the file "{escape_unprintable(name)}" has a blocked extension'
            )
        return None

    def explain_rules(self, message: Message, decision: Decision | None) -> list[str]:
        """Return the notes that `explain` prints: why `decision` flags, or why a DMARC failure does not."""
        if decision:  # The table of weights truncates the description.
            return [f"Flagged because {decision.description}."] * (decision.reason in _REASONS)
        if not _violates_dmarc_policy(message):
            return []
        cause = (
            "it came through a list or forwarder from which the site has ham"
            if self._enforces_dmarc
            else "enforce_dmarc is false"
        )
        return [f"The message fails DMARC, but {cause}."]

    def _check_dmarc(self, message: Message) -> str | None:
        if _violates_dmarc_policy(message) and self._enforces_dmarc and not self._is_forwarded(message):
            return f"it fails DMARC, and From's domain publishes p={message.authentication.policy}"
        return None

    def _is_forwarded(self, message: Message) -> bool:
        """Return whether `message` came through a list or forwarder from which the site has ham."""
        keys = compute_signer_keys((message.authentication.dkim or "").partition(":")[2].encode())
        if message.connection:
            keys += compute_client_keys(message.connection)
        return any(key in self._reputation for key in keys)

    def _check_impersonation(
        self, message: Message, parse_sender: Callable[[Message], Sender], recipients: Sequence[Recipient]
    ) -> str | None:
        # A mail client displays some address even if From is malformed or has several.
        if author := message.author:
            values, authors = [message.get_raw_field(header_scanner.FROM)], [author]
        else:
            values = message.header.get_values(b"from")[:_MAX_AUTHORS]
            authors = extract_addresses(values, _MAX_AUTHORS)
        site_domains = self._get_site_domains(tuple(recipients))
        for address in authors:
            domain = get_domain(address)
            parsed = parse_author_domain(_restore_case(domain, values[0]))
            if imitated := find_imitated_domain(parsed, site_domains, self._reputation):
                return f"{parsed.registered.decode(errors='replace')} is a look-alike of {imitated}"
            if self._protected_domains and (description := self._check_protected_domain(message, domain)):
                return description
        if self._names:
            for value in values:
                if entries := self._names.find_entries(value):
                    sender = parse_sender(message)
                    if description := self._check_protected_name(message, sender, entries, site_domains):
                        return description
        return None

    def _check_protected_domain(self, message: Message, domain: bytes) -> str | None:
        results = message.authentication
        # An ambiguous From may have no DMARC result, and a forger's name server can suppress that of DKIM.
        is_checked = results.dkim or results.dmarc or (results.spf and not message.author)
        if (
            message.connection  # Not local, private or logged in.
            and is_checked
            and not results.unverified
            and (matches := self._protected_domains.intersection(list_domain_suffixes(domain)))
            and not is_from_authenticated(message)
        ):
            return f"{min(matches).decode()} is in protected_domains, and the sender is not authenticated"
        return None

    def _check_protected_name(
        self, message: Message, sender: Sender, entries: dict[bytes, str], site_domains: dict[str, set[bytes]]
    ) -> str | None:
        """Check a message that displays a protected name. `entries` maps its addresses to the name."""
        prefix = f'"{min(entries.values())}" is in protected_names'
        local_part, _, domain = sender.address.rpartition(b"@")
        if sender.address in entries or b"%s@%s" % (local_part.partition(b"+")[0], domain) in entries:
            is_forged = message.authentication.dmarc == "fail" and not self._is_forwarded(message)
            return f"{prefix}, and its address fails DMARC" if is_forged else None
        if not message.connection and (hop := sender.hop()):
            organization = get_organization_domain(domain)
            if hop.is_authenticated or any(organization in each for each in site_domains.values()):
                return None  # The site's own mail, such as that of a ticket system.
        # A list that rewrites From keeps the author's name. Anyone can write "via", so the route must match.
        if sender.compute_traits().is_shared and self._is_forwarded(message):
            return None
        return f"{prefix}, but not with this address"

    def _index_site_domains(self, recipients: tuple[Recipient, ...]) -> dict[str, set[bytes]]:
        """Return the domains of `recipients`, `owner_domain` and `protected_domains`, by skeleton."""
        recipient_domains = frozenset().union(*map(_list_recipient_domains, recipients))
        return index_by_skeleton(
            filter(None, (*recipient_domains, self._owner_domain, *self._protected_domains))
        )


@lru_cache(maxsize=1024)
def _list_recipient_domains(recipient: Recipient) -> list[bytes]:
    return [
        get_domain(normalize_address(address.strip("<> ").encode(errors="replace")))
        for address in (recipient.address, *recipient.owners)
        if "@" in address
    ]


def _violates_dmarc_policy(message: Message) -> bool:
    return message.authentication.dmarc == "fail" and message.authentication.policy is not None


def _restore_case(domain: bytes, from_value: bytes) -> bytes:
    """Return the lower-case `domain` as `from_value` spells it, if an upper-case I may be in it."""
    if _CAPITAL_I in from_value and (start := from_value.lower().rfind(domain)) >= 0:
        return from_value[start : start + len(domain)]
    return domain


def _parse_protected_domain(entry: str) -> bytes:
    domain = encode_domain(_DOMAIN_WILDCARD.sub("", entry.strip()).removesuffix(".").encode())
    prefix = f"the protected_domains entry {entry!r}"
    if not (name := parse_dns_name(domain)):
        raise ConfigError(f'{prefix} is not a domain. Write one domain per entry, such as "example.org".')
    if load_public_suffixes().is_public(name):
        raise ConfigError(f"{prefix} is a public suffix. Name a registered domain, such as example.{name}.")
    return domain
