"""Turns a message into headers and a log line. It produces both even if scoring fails."""

import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from milter_nb.auth.authentication_results import parse_trusted_results
from milter_nb.auth.authenticator import Authenticator
from milter_nb.auth.dkim import TEST_KEYS, DkimVerifier
from milter_nb.auth.lookups import Answer, Lookups, PendingLookups, Query
from milter_nb.config import Settings
from milter_nb.errors import StoreError
from milter_nb.escaping import escape_unprintable
from milter_nb.message.reader import Message
from milter_nb.message.status_header import NO_RESULTS, AuthenticationResults, Status
from milter_nb.milter.session import IncomingMessage
from milter_nb.owners import OwnerResolver
from milter_nb.scoring.scorer import Scorer
from milter_nb.scoring.verdict import Verdict
from milter_nb.senders.access_lists import list_from_addresses
from milter_nb.senders.correspondents import CorrespondentStore
from milter_nb.senders.recorder import CorrespondentRecorder
from milter_nb.senders.throttling import throttle_warnings
from milter_nb.server.log import describe_error, log
from milter_nb.server.outgoing import OutgoingMailHandler
from milter_nb.server.shared_counters import WorkerCounters
from milter_nb.stats.last_error import record_last_error
lazy from milter_nb.message.documents.content import Content

Headers = list[tuple[bytes, bytes]]
_REFRESH_INTERVAL_SECONDS = 0.003  # Between checks for a new model. A trainer takes longer to exit.
_ERROR_VERDICT = Verdict("unscored", reason="error")
TEST_QUEUE_ID = b"doctor"  # Marks test messages, which are not counted. Postfix never uses this ID.


class _Bodies(NamedTuple):
    """A message as parsed for its headers and for its sender's login. Both are None if parsing failed."""

    results: AuthenticationResults
    incoming: Message | None = None
    outgoing: Message | None = None


class PendingMessage(NamedTuple):
    """A `message` that waits for DNS answers or its documents. `started_at` is on the monotonic clock."""

    message: IncomingMessage
    started_at: float
    authenticator: Authenticator | None = None  # Set if the sender must be authenticated here.
    parsed: Message | None = None  # Its header, so that the rules use the authenticated From address.
    bodies: _Bodies | None = None  # Set while its documents are parsed.

    @property
    def is_test(self) -> bool:
        return self.message.queue_id == TEST_QUEUE_ID


class PendingDocuments(Exception):
    """`pending` cannot be scored until its `documents` are parsed and passed to `Tagger.add_documents`."""

    def __init__(self, pending: PendingMessage, documents: Sequence[bytes]) -> None:
        self.pending, self.documents = pending, documents


class Tagger:
    """Authenticates, scores, records, logs and counts messages according to `settings`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        owners = OwnerResolver(settings)
        get_owner = lru_cache(1024)(lambda address: owners.get_owner(address.decode(errors="replace")))
        self._resolve_recipient = lru_cache(1024)(
            lambda address: owners.resolve_recipient(address.decode(errors="replace"))
        )
        warn = throttle_warnings(lambda text: log(f"warning: {text}"))
        correspondents = CorrespondentStore(settings, is_scoring=True)  # One connection reads and writes.
        self._scorer = Scorer(settings, warn, correspondents)
        self._recorder = CorrespondentRecorder(correspondents, warn)
        self._outgoing = OutgoingMailHandler(settings, self._scorer, self._recorder, get_owner)
        self._reader = self._scorer.reader
        self._refresh_at = 0.0
        self._header_names = [name.encode() for name in settings.header_names]

    def report_error(self, error: Exception) -> None:
        """Log an unexpected `error`, and record it for `doctor`."""
        description = describe_error(error)
        log(f"warning: {description}")
        record_last_error(self._settings, description)

    def refresh(self) -> None:
        """Reload the model file if it changed. If it is unusable, log once and keep the last valid one."""
        try:
            self._scorer.refresh()
        except StoreError as error:
            log(f"warning: {error}")
        except Exception as error:
            self.report_error(error)

    def begin_message(
        self, message: IncomingMessage, get_cached_answer: Callable[[Query], Answer | None]
    ) -> PendingMessage:
        """Prepare to authenticate `message`. `get_cached_answer` reads the DNS cache."""
        started, settings = time.monotonic(), self._settings
        is_complete = message.limit in (None, "forged")
        if settings.dkim and is_complete and not (settings.trusted_authserv_ids or self._is_exempt(message)):
            try:
                parsed = self._reader.read_header(message.raw)
                lookups = Lookups(
                    _get_test_answer if message.queue_id == TEST_QUEUE_ID else get_cached_answer
                )
                verifier = DkimVerifier(message.raw, parsed, message.start)
                authors = [] if parsed.author else list_from_addresses(parsed.header)
                authenticator = Authenticator(
                    parsed, verifier, authors, message.sender, message.recipients, lookups
                )
                return PendingMessage(message, started, authenticator, parsed)
            except Exception as error:
                self.report_error(error)
        return PendingMessage(message, started)

    def finish_message(self, pending: PendingMessage, counters: WorkerCounters) -> tuple[Headers, bytes]:
        """Score, log and count `pending`. Return the headers to add, and any reason to hold it.

        Raises PendingLookups or PendingDocuments, with no other effect, if it must wait for either.
        """
        message = pending.message
        is_exempt = self._is_exempt(message)
        bodies = pending.bodies or self._read_bodies(pending, is_exempt)
        if pending.started_at >= self._refresh_at:
            self._refresh_at = pending.started_at + _REFRESH_INTERVAL_SECONDS
            self.refresh()
        verdict, status, hold_reason = self._classify_message(message, bodies, counters)
        _log_verdict(message, verdict, status, is_exempt)
        if not (message.login or pending.is_test):
            outcome = verdict.name if verdict.score is not None else verdict.reason or "error"
            counters.count_incoming(outcome, time.monotonic() - pending.started_at)
        return [] if is_exempt else self._build_headers(verdict, status), hold_reason

    def add_documents(self, pending: PendingMessage, contents: Sequence[Content]) -> None:
        """Complete `pending`, which came from PendingDocuments, with the `contents` of its documents."""
        for parsed in filter(None, pending.bodies[1:] if pending.bodies else ()):
            try:
                self._reader.add_documents(parsed, contents)
            except Exception as error:
                self.report_error(error)

    def _read_bodies(self, pending: PendingMessage, is_exempt: bool) -> _Bodies:
        """Authenticate and parse `pending`. Raises PendingLookups or PendingDocuments."""
        message, reader, results = pending.message, self._reader, NO_RESULTS
        if pending.authenticator:
            try:
                results = pending.authenticator.compute_results()
            except PendingLookups:
                raise
            except Exception as error:
                self.report_error(error)
        incoming = outgoing = None
        try:
            if message.login:
                outgoing = reader.read_body_without_documents(reader.read_header(message.raw), NO_RESULTS)
            if not is_exempt:
                incoming = pending.parsed or reader.read_header(message.raw)
                if authserv_ids := self._settings.trusted_authserv_ids:
                    results = parse_trusted_results(incoming, authserv_ids, message.queue_id)
                reader.read_body_without_documents(incoming, results)
        except Exception as error:
            self.report_error(error)
            return _Bodies(results)
        bodies = _Bodies(results, incoming, outgoing)
        if (parsed := incoming or outgoing) and parsed.documents:
            raise PendingDocuments(pending._replace(bodies=bodies), parsed.documents)
        return bodies

    def _is_exempt(self, message: IncomingMessage) -> bool:
        """Return whether `message` gets no headers, because its client has a SASL login."""
        return bool(message.login) and not self._settings.tag_authenticated

    def _classify_message(
        self, message: IncomingMessage, bodies: _Bodies, counters: WorkerCounters
    ) -> tuple[Verdict, Status, bytes]:
        """Return the verdict, the status header, and any reason to hold the message."""
        results, incoming, outgoing = bodies
        verdict, hold_reason = _ERROR_VERDICT, b""
        try:
            if outgoing:
                verdict, hold_reason = self._outgoing.process_message(message, outgoing, counters)
            if incoming:
                verdict = self._process_incoming(incoming, message)
        except Exception as error:
            self.report_error(error)
            verdict = _ERROR_VERDICT
        status = Status(verdict.name, verdict.reason, message.limit or verdict.limit, results)
        return verdict, status, hold_reason

    def _process_incoming(self, parsed: Message, message: IncomingMessage) -> Verdict:
        """Score `parsed` for the recipients of `message`. Unless it is spam, record its list address."""
        if parsed.connection:  # First, so that `score` later finds the state that this verdict had.
            self._scorer.clients.record_delivery(parsed, parsed.connection)
        verdict = self._scorer.score_incoming(parsed, [*map(self._resolve_recipient, message.recipients)])
        if verdict.name != "spam":
            self._recorder.record_list_address(parsed)
        return verdict

    def _build_headers(self, verdict: Verdict, status: Status) -> Headers:
        probability_name, score_name, flag_name, status_name = self._header_names
        flag_header = flag_name, b"YES" if verdict.name == "spam" else b"NO"
        status_header = status_name, status.format_header_value()
        if verdict.score is None:
            return [flag_header, status_header]
        return [
            (probability_name, b"%.4f" % verdict.probability),
            (score_name, b"%.3f" % verdict.score),
            flag_header,
            status_header,
        ]


def _get_test_answer(query: Query) -> Answer:
    """Answer `query` for a test message, which must not depend on the network."""
    return Answer((TEST_KEYS[query[0]],) if query[0] in TEST_KEYS else ())


def _log_verdict(message: IncomingMessage, verdict: Verdict, status: Status, is_exempt: bool) -> None:
    queue_id = message.queue_id.decode("latin-1") or "NOQUEUE"
    exemption = "authenticated, not tagged: " if is_exempt else ""
    score = "" if verdict.score is None else f" score={verdict.score:.3f}"
    login = f" login={escape_unprintable(message.login.decode(errors='replace'))}" if message.login else ""
    log(f"{queue_id}: {exemption}{status.format_summary()}{score} size={len(message.raw)}{login}")
