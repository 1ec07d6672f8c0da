"""Combines DKIM, SPF and DMARC for one incoming message, with no lookup that cannot change a result."""

from collections.abc import Callable, Sequence
from functools import cached_property

from milter_nb.auth.dkim import DkimVerifier
from milter_nb.auth.dmarc import ENFORCED_POLICIES, find_dmarc_record
from milter_nb.auth.domains import get_dns_domain, is_aligned, parse_dns_name
from milter_nb.auth.lookups import Lookups, PendingLookups, Query, RecordType
from milter_nb.message.header_fields import normalize_address
from milter_nb.message.reader import Message
from milter_nb.message.status_header import AuthenticationResults
from milter_nb.message.trace_headers import Hop
lazy from milter_nb.auth.spf import evaluate_spf

_MAX_AUTHOR_DOMAINS = 4  # If From is ambiguous.
_MAX_RECIPIENT_DOMAINS = 3
_MAX_MX_HOSTS = 10
_MAX_LOCAL_PART_BYTES = 256
_NO_DMARC_RESULT = None, None


class Authenticator:
    """Authenticates `message`, whose signatures `verifier` has, with the answers in `lookups`.

    If From is ambiguous, `possible_authors` has the addresses that a mail client might show. `sender` and
    `recipients` are the envelope.
    """

    def __init__(
        self,
        message: Message,
        verifier: DkimVerifier,
        possible_authors: Sequence[bytes],
        sender: bytes,
        recipients: Sequence[bytes],
        lookups: Lookups,
    ) -> None:
        self._message, self._verifier, self.lookups = message, verifier, lookups
        self._possible_authors, self._sender, self._recipients = possible_authors, sender, recipients
        self._author = get_dns_domain(message.author)
        self._spf: str | None = None

    def compute_results(self) -> AuthenticationResults:
        """Raises PendingLookups, and may then be called again."""
        verifier, author, hop = self._verifier, self._author, self._message.connection
        # SPF says nothing about a local client, so DMARC cannot fail either.
        if hop is None:
            return AuthenticationResults(self._verify_dkim())
        signer = verifier.first_signer
        is_signed = bool(
            signer
            and is_aligned(signer.domain, author)
            and verifier.verify_first_candidate(self._get_keys([signer.key_name]))
            and (dkim := self._verify_dkim() or "").startswith("aligned:")
        )
        if is_signed and signer and signer.domain == author:  # No DMARC record can make this fail.
            return AuthenticationResults(dkim)

        # The checks advance independently, or a forger's slow name server would use up the deadline.
        queries: list[Query] = []

        def run_check[Result](check: Callable[[], Result]) -> Result | None:
            try:
                return check()
            except PendingLookups as pending:
                queries.extend(pending.queries)
            return None

        token = run_check(self._verify_dkim)
        dmarc, policy = run_check(lambda: self._evaluate_dmarc(hop, token)) or _NO_DMARC_RESULT
        spf = self._spf if is_signed else run_check(lambda: self._evaluate_spf(hop))
        has_failed = dmarc == "fail" or spf in ("fail", "softfail")
        if has_failed and run_check(lambda: self._may_be_own_mx(hop)):
            spf, dmarc, policy = None, None, None
        unverified = None if is_signed else run_check(self._find_unverified_cause)
        if queries:
            raise PendingLookups(queries)
        is_spf_aligned = spf == "pass" and is_aligned(self._spf_domain or "", author)
        spf_domain = self._spf_domain if is_spf_aligned else None
        return AuthenticationResults(token, spf, spf_domain, dmarc, policy, unverified)

    def _find_unverified_cause(self) -> str | None:
        """Return why a check of From's own domain has no result. A forger controls the DNS of any other."""
        if self._verifier.is_too_large:
            return "size"
        keys = self._get_keys([name for name in self._verifier.key_names if is_aligned(name, self._author)])
        has_spf_error = self._spf == "temperror" and is_aligned(self._spf_domain or "", self._author)
        return "dns" if has_spf_error or None in keys.values() else None

    def _get_keys(self, names: Sequence[str]) -> dict[str, bytes | None]:
        answers = self.lookups.get_all_records([(name, "DKIM") for name in names])
        return {
            name: None if records is None else b"".join(records)
            for name, records in zip(names, answers, strict=True)
        }

    def _verify_dkim(self) -> str | None:
        verifier = self._verifier
        signer = verifier.first_signer
        if signer and verifier.verify_first_candidate(self._get_keys([signer.key_name])):
            return verifier.compute_result({})
        return verifier.compute_result(self._get_keys(verifier.key_names))

    @cached_property
    def _helo(self) -> bytes:
        return self._message.connection.from_clause.split()[1] if self._message.connection else b""

    @cached_property
    def _spf_domain(self) -> str | None:
        """The domain of the envelope sender, or the HELO name for a bounce."""
        return get_dns_domain(normalize_address(self._sender or b"postmaster@" + self._helo))

    def _evaluate_spf(self, hop: Hop) -> str:
        if self._spf is None:
            local_part = self._sender.rpartition(b"@")[0][:_MAX_LOCAL_PART_BYTES].decode(errors="replace")
            helo = self._helo[:_MAX_LOCAL_PART_BYTES].decode(errors="replace")
            domain = self._spf_domain
            self._spf = evaluate_spf(hop.client, local_part, domain, helo, self.lookups) if domain else "none"
        return self._spf

    def _evaluate_dmarc(self, hop: Hop, dkim: str | None) -> tuple[str | None, str | None]:
        """Return the result and the enforced policy. An ambiguous From can fail, but never pass."""
        if self._author:
            return self._evaluate_dmarc_domain(self._author, hop, dkim)
        domains = dict.fromkeys(filter(None, map(get_dns_domain, self._possible_authors)))
        queries: list[Query] = []
        for domain in [*domains][:_MAX_AUTHOR_DOMAINS]:
            try:
                result, policy = self._evaluate_dmarc_domain(domain, hop, dkim)
            except PendingLookups as pending:
                queries += pending.queries
                continue
            if policy:
                return result, policy
        if queries:
            raise PendingLookups(queries)
        return _NO_DMARC_RESULT

    def _evaluate_dmarc_domain(
        self, domain: str, hop: Hop, dkim: str | None
    ) -> tuple[str | None, str | None]:
        record = find_dmarc_record(domain, self.lookups)
        if record is None:
            return _NO_DMARC_RESULT
        if not record.policy:
            return "none", None
        if dkim and dkim.startswith("aligned:") and record.accepts_signer(dkim.removeprefix("aligned:")):
            return "pass", None
        spf = self._evaluate_spf(hop) if record.accepts_spf_domain(self._spf_domain or "") else None
        if spf == "pass":
            return "pass", None
        # A valid signature that does not authenticate From, because a replay could have changed the message,
        # is neither a pass nor a failure.
        if spf == "temperror" or self._verifier.may_have_signature(record.accepts_signer, self._get_keys):
            return _NO_DMARC_RESULT
        return "fail", record.policy if record.policy in ENFORCED_POLICIES else None

    def _may_be_own_mx(self, hop: Hop) -> bool:
        """Return whether the client is an MX of a recipient's domain, or a failed lookup leaves that open.

        A hosted gateway sends from other addresses than it receives on, so a verified client name in the
        organization of an MX counts too.
        """
        domains = dict.fromkeys(get_dns_domain(normalize_address(each)) for each in self._recipients)
        queried_domains = [*filter(None, domains)][:_MAX_RECIPIENT_DOMAINS]
        answers = self.lookups.get_all_records([(domain, "MX") for domain in queried_domains])
        hosts = [name for names in answers for name in filter(None, map(parse_dns_name, names or ()))]
        client_name = parse_dns_name(hop.client_name)
        if None in answers or any(is_aligned(host, client_name) for host in hosts):
            return True
        record_type: RecordType = "AAAA" if ":" in hop.client else "A"
        answers = self.lookups.get_all_records([(host, record_type) for host in hosts[:_MAX_MX_HOSTS]])
        return any(addresses is None or hop.client.encode() in addresses for addresses in answers)
