"""Records correspondents and mailing list addresses from the mail that passes through the milter."""

import time
from collections.abc import Callable

from milter_nb.config import DAY
from milter_nb.errors import StoreError
from milter_nb.message.header_fields import normalize_address
from milter_nb.message.header_scanner import LIST_POST
from milter_nb.message.reader import Message
from milter_nb.senders.citations import extract_own_ids
from milter_nb.senders.correspondents import (
    MAX_RECIPIENTS,
    REPLY_DAYS,
    CorrespondentRecord,
    CorrespondentStore,
    compute_binding_key,
    compute_list_key,
    compute_post_key,
    compute_public_key,
    create_record,
)
from milter_nb.senders.sender import extract_list_address, get_organization_domain, parse_incoming_sender
from milter_nb.senders.sent_records import build_sent_records
from milter_nb.store.keys import SHARED_ID, compute_owner_id

# These limits keep forged List-Post fields from evicting the correspondent records.
_MAX_LISTS_PER_DAY = 1000
_MAX_POSTS_PER_DAY = 1000
_MAX_LIST_POST_BYTES = 400
_BINDING_DAYS = 30  # From the last use of the bound address.


class CorrespondentRecorder:
    """Writes to `correspondents`, and passes storage errors to `warn`."""

    def __init__(self, correspondents: CorrespondentStore, warn: Callable[[str], object]) -> None:
        self._correspondents = correspondents
        self._warn = warn
        self._verified_list_fields: set[bytes] = set()
        self._post_count = 0
        self._current_day = 0.0

    def record_outgoing(
        self, message: Message, login: str, recipients: list[bytes], envelope_sender: str = ""
    ) -> None:
        """Record that the SASL user `login` sent `message` to the envelope `recipients`.

        `login` and `envelope_sender` must be normalized as owner names.
        """
        addresses, now = [*map(normalize_address, recipients[:MAX_RECIPIENTS])], time.time()
        try:
            owner = compute_owner_id(self._resolve_login(login, envelope_sender))
            records = build_sent_records(message, owner, addresses, now, self._correspondents.has_record)
        except StoreError as error:
            self._warn(str(error))
            return
        self._add_records(records)

    def record_list_address(self, message: Message) -> None:
        """Record the List-Post address of `message`, if any: mail that forges a list omits that field.

        Anyone can write the field, so it marks the address as a list only if `message` came from that domain.
        Otherwise it affects only a user's answer to `message` that goes to that address.
        """
        if not (message.header_index[LIST_POST] and self._correspondents.exists()):
            return
        field, now = message.get_raw_field(LIST_POST)[:_MAX_LIST_POST_BYTES], time.time()
        if now // DAY != self._current_day:
            self._verified_list_fields, self._post_count, self._current_day = set(), 0, now // DAY
        if field in self._verified_list_fields or not (address := extract_list_address(field)):
            return
        own_ids = extract_own_ids(message)
        # `message` may be the copy of a user's post that was sent before the list was known.
        keys, records = [*map(compute_public_key, own_ids)], []
        if len(self._verified_list_fields) < _MAX_LISTS_PER_DAY and _is_from_list_server(message, address):
            self._verified_list_fields.add(field)
            records.append(create_record(compute_list_key(address), SHARED_ID, now))
        elif self._post_count < _MAX_POSTS_PER_DAY:
            self._post_count += 1
            keys += [compute_post_key(address, message_id) for message_id in own_ids]
        else:
            return
        self._add_records(records + [create_record(key, SHARED_ID, now, REPLY_DAYS) for key in keys])

    def _resolve_login(self, login: str, envelope_sender: str) -> str:
        """Return the owner for a SASL `login`. Raises StoreError.

        A `login` without a domain is bound to the first `envelope_sender` that has it as the local part,
        because the same local part in another domain may be another user's.
        """
        if not envelope_sender.startswith(f"{login}@"):
            return login
        login_id, owner = compute_owner_id(login), compute_owner_id(envelope_sender)
        any_key, own_key = compute_binding_key(login_id), compute_binding_key(login_id, owner)
        if self._correspondents.has_record(any_key) and not self._correspondents.has_record(own_key):
            return login
        self._add_records(
            [create_record(key, owner, time.time(), _BINDING_DAYS) for key in (any_key, own_key)]
        )
        return envelope_sender

    def _add_records(self, records: list[CorrespondentRecord]) -> None:
        try:
            if records:
                self._correspondents.add_records(records)
        except StoreError as error:
            self._warn(str(error))


def _is_from_list_server(message: Message, list_address: bytes) -> bool:
    """Return whether DKIM, SPF or the verified client name ties `message` to the domain of `list_address`.

    The envelope sender must be there too and differ from the author, unlike in a mailbox user's own mail.
    """
    domain = get_organization_domain(list_address)
    return_path = normalize_address(message.header.get_first_value(b"return-path").strip(b"<>"))
    if get_organization_domain(return_path) != domain or return_path == message.author:
        return False
    results = message.authentication
    outcome, _, signer = (results.dkim or "").partition(":")
    return (
        results.spf == "pass"
        or (outcome in ("pass", "aligned") and get_organization_domain(signer.encode()) == domain)
        or get_organization_domain(parse_incoming_sender(message).client_name) == domain
    )
