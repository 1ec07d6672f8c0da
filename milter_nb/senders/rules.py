"""Applies the sender rules: blocklist, allowlist, per-user reputation, replies and correspondents."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from milter_nb.config import Settings
from milter_nb.errors import StoreError
from milter_nb.escaping import escape_unprintable
from milter_nb.message.reader import Message
from milter_nb.owners import Recipient
from milter_nb.senders.access_lists import AccessLists
from milter_nb.senders.citations import has_citation_field, is_bounce
from milter_nb.senders.correspondents import CorrespondentStore
from milter_nb.senders.personal_rules import (
    PERSONAL_REASONS,
    PersonalRules,
    combine_decisions,
    compute_pair_keys,
)
from milter_nb.senders.personal_rules import Decision as Decision
from milter_nb.senders.providers import is_provider, is_shared_client
from milter_nb.senders.recipients import find_header_recipients, has_several_recipients, parse_only_recipient
from milter_nb.senders.reputation import SenderReputation
from milter_nb.senders.sender import Sender, is_from_authenticated
from milter_nb.senders.throttling import throttle_warnings

_SITE_REASONS = ("gtube", "block", "allow")  # These precede the personal rules.


class SenderRules:
    """The sender rules. An unusable database is reported to `warn`, and the other rules still apply."""

    def __init__(
        self, settings: Settings, correspondents: CorrespondentStore, warn: Callable[[str], object]
    ) -> None:
        self._settings = settings
        self._lists = AccessLists(settings)
        self._has_lists = bool(settings.allow or settings.block)
        self.reputation = SenderReputation(Path(settings.db))
        self._correspondents = correspondents
        self._warn = throttle_warnings(warn)

    def apply_rules(
        self, message: Message, parse_sender: Callable[[Message], Sender], recipients: Sequence[Recipient]
    ) -> Decision | None:
        """Return the decision of the first rule that applies to `message`, or None.

        `parse_sender` is called only if a rule may apply.
        """
        status = message.status  # None in the milter.
        recorded_reason = status.reason if status and status.reason in PERSONAL_REASONS else None
        may_be_personal = bool(recipients or recorded_reason) and self._may_be_personal(message)
        if not (may_be_personal or self._has_lists):
            return None
        sender = parse_sender(message)
        if entry := self._lists.find_block_entry(sender):
            return Decision("block", True, f'the block entry "{entry.text}"')
        if entry := self._lists.find_allow_entry(sender):
            return Decision("allow", False, f'the allow entry "{entry.text}"')
        if not (may_be_personal and (sender.address or is_bounce(message))):
            return None
        if recorded_reason and not parse_only_recipient(message):
            return self._reconstruct_decision(message, sender, recipients, recorded_reason)
        if self._is_stranger(message, sender, recipients) and not is_bounce(message):
            return None
        decision = self._decide(message, sender, recipients, combine_decisions)
        if decision and status and not recorded_reason and has_several_recipients(message):
            return None  # The milter found that the other recipients' rules differ.
        return decision

    def refresh(self) -> None:
        try:
            self.reputation.refresh()
        except StoreError as error:
            self._warn(str(error))

    def explain_rules(self, message: Message, sender: Sender, recipients: Sequence[Recipient]) -> list[str]:
        """Return the notes that `explain` prints about rules that nearly applied."""
        return self._explain_allow_entry(message, sender) + self._explain_recipients(
            message, sender, recipients
        )

    def _may_be_personal(self, message: Message) -> bool:
        """Return whether a personal rule may apply to `message`, without a look-up."""
        return self.reputation.has_personal_rules or (
            self._correspondents.exists()
            and (has_citation_field(message) or is_from_authenticated(message) or is_bounce(message))
        )

    def _is_stranger(self, message: Message, sender: Sender, recipients: Sequence[Recipient]) -> bool:
        """Return whether no rule about `sender` can decide. This is the fast path for most mail."""
        is_reply = has_citation_field(message)
        # Only a reply can cover a recipient who has no record of `sender`, so otherwise check just one.
        pairs = compute_pair_keys(sender, recipients if is_reply else recipients[:1])
        if any(pair in self.reputation for pair in pairs):
            return False
        if not ((is_reply or sender.is_authenticated) and self._correspondents.exists()):
            return True
        try:
            return not any(map(self._correspondents.has_record, pairs))
        except StoreError as error:
            self._warn(str(error))
            return True

    def _decide[Result](
        self,
        message: Message,
        sender: Sender,
        recipients: Sequence[Recipient],
        collect: Callable[[Iterable[Decision | None]], Result],
    ) -> Result:
        """Return what `collect` makes of the lazily computed decisions for `recipients`."""
        if self._correspondents.exists():
            rules = PersonalRules(
                message, sender, recipients, self.reputation, self._correspondents.has_record
            )
            try:
                return collect(map(rules.decide_for_recipient, recipients))
            except StoreError as error:
                self._warn(str(error))
        rules = PersonalRules(message, sender, recipients, self.reputation, lambda _: False)
        return collect(map(rules.decide_for_recipient, recipients))

    def _reconstruct_decision(
        self, message: Message, sender: Sender, recipients: Sequence[Recipient], recorded_reason: str
    ) -> Decision | None:
        """Decide for a stored `message` that had several recipients, of whom `recipients` are known.

        Another recipient may have sent the cited message, or have had the rule that gave `recorded_reason`.
        """
        candidates = [*recipients, *find_header_recipients(message, self._settings)]
        decisions: list[Decision | None] = self._decide(message, sender, candidates, list)
        known = combine_decisions(decisions[: len(recipients)])
        if recipients and not known:
            return None
        agreeing = [each for each in decisions if each and (not known or each.is_spam == known.is_spam)]
        return min(agreeing, key=lambda decision: decision.reason != recorded_reason, default=None)

    def _explain_recipients(
        self, message: Message, sender: Sender, recipients: Sequence[Recipient]
    ) -> list[str]:
        """Name a personal rule that the milter did not apply, if `message` had several recipients."""
        status = message.status
        if (
            not status
            or status.reason in PERSONAL_REASONS + _SITE_REASONS
            or not has_several_recipients(message)
        ):
            return []
        candidates = [*recipients, *find_header_recipients(message, self._settings)]
        decisions: list[Decision | None] = self._decide(message, sender, candidates, list)
        for recipient, decision in zip(candidates, decisions, strict=True):
            if decision:
                return [
                    f"For {escape_unprintable(recipient.address)} alone, the verdict is "
                    f"{'spam' if decision.is_spam else 'ham'} with reason={decision.reason}: "
                    f"{decision.description}. The message had several recipients, and the milter applies "
                    "such a rule only if it gives the same verdict for all of them."
                ]
        return []

    def _explain_allow_entry(self, message: Message, sender: Sender) -> list[str]:
        """Explain why an allow entry that matches `sender` did not apply, and how to make it apply."""
        if not (entry := self._lists.find_allow_candidate(sender)):
            return []
        if self._lists.find_block_entry(sender):
            return [f'The allow entry "{entry.text}" matches too, but block comes first.']
        if self._lists.find_allow_entry(sender):
            return []
        prefix = f'The allow entry "{entry.text}" matches, but the sender is not vouched for:'
        if not sender.address:
            return [f"{prefix} From is not one address in under 998 bytes. Ask the sender to correct it."]
        results = message.authentication
        cause = (
            "it has no DKIM or SPF pass aligned with From "
            f"(dkim={results.dkim or 'unchecked'}, spf={results.spf or 'unchecked'})"
        )
        remedy = "If it is genuine, ask the sender to set up DKIM or SPF for the From domain"
        if not (client := sender.client):
            return [f"{prefix} {cause}, and no client is recorded. {remedy}."]
        prefix += f" {cause}, and the entry names no network that holds its client, {client}."
        if is_shared_client(client) or is_provider(sender.client_name):
            return [f"{prefix} {remedy}. Name that client only if nobody else can send through it."]
        new_entry = json.dumps(f"{entry.text} {client}", ensure_ascii=False)
        return [
            f"{prefix} {remedy}. Or, if that is their own server, make the entry `{new_entry}` and reload."
        ]
