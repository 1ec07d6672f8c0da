"""Reads the DKIM, SPF and DMARC results of earlier milters from Authentication-Results (RFC 8601).

A sender can forge that field, and OpenDKIM leaves it in place when it skips a message. A sender does not know
the queue id, so each trusted verifier must append it to its authserv-id. The topmost result of each
method is used, in any order.
"""

import re
from collections.abc import Collection, Iterator

from milter_nb.auth.dmarc import ENFORCED_POLICIES
from milter_nb.auth.domains import format_pass, get_dns_domain, is_aligned, parse_dns_name
from milter_nb.auth.signature import MAX_HEADER_BYTES, MAX_SIGNATURES, covers_fields, is_weak, parse_tags
from milter_nb.config import QUEUE_ID
from milter_nb.message.header_fields import Header, strip_comments_and_quotes
from milter_nb.message.reader import Message
from milter_nb.message.status_header import NO_RESULTS, AuthenticationResults

_RESULT = re.compile(rb"\s*+(dkim|spf|dmarc)\s*+(?:/\s*+\d++\s*+)?=\s*+(\w+)")
_PROPERTY = re.compile(rb"\s(?:header|smtp|policy)\.([adi]|from|mailfrom|helo|dmarc)\s*+=\s*+(\S+)")
_POLICY_COMMENT = re.compile(rb"dmarc=fail \((?:p=)?(reject|quarantine)\b")  # As OpenDMARC writes it.
_SPF_RESULTS = (b"pass", b"fail", b"softfail", b"neutral", b"none", b"permerror", b"temperror")

Results = list[tuple[bytes, dict[bytes, bytes]]]  # Each outcome, with its properties.


def parse_trusted_results(
    message: Message, authserv_ids: Collection[str], queue_id: bytes
) -> AuthenticationResults:
    """Return the results in the fields of `message` that have one of `authserv_ids` and this `queue_id`."""
    if message.root_part.start > MAX_HEADER_BYTES or not queue_id:
        return NO_RESULTS
    dkim: Results = []
    spf: Results = []
    dmarc: Results = []
    for clauses in _iter_trusted_clauses(message.header, authserv_ids, queue_id):
        dkim, dmarc = dkim or _parse_results(clauses, b"dkim"), dmarc or _parse_results(clauses, b"dmarc")
        spf = spf or _parse_results(clauses, b"spf")
    token, has_dmarc_pass = _check_signatures(message, dkim, dmarc)
    results = AuthenticationResults(token, dmarc="pass" if has_dmarc_pass else None)
    if not message.connection:  # SPF says nothing about a local client, so DMARC cannot fail either.
        return results
    author = get_dns_domain(message.author)
    outcome, properties = spf[0] if spf else (b"", {})
    domain = get_dns_domain((properties.get(b"mailfrom") or properties.get(b"helo", b"")).strip(b"<>"))
    is_spf_aligned = is_aligned(domain or "", author)
    if outcome in _SPF_RESULTS:
        spf_domain = domain if outcome == b"pass" and is_spf_aligned else None
        results = results._replace(spf=outcome.decode(), spf_domain=spf_domain)
    has_dns_failure = (outcome == b"temperror" and is_spf_aligned) or any(
        outcome == b"temperror" and is_aligned(_parse_signing_domain(properties) or author or "", author)
        for outcome, properties in dkim
    )
    if has_dns_failure:
        results = results._replace(unverified="dns")
    outcome, properties = dmarc[0] if dmarc else (b"", {})
    if outcome == b"none" or (outcome == b"fail" and not has_dns_failure):
        policy = properties.get(b"dmarc", b"").decode("latin-1")
        is_enforced = outcome == b"fail" and policy in ENFORCED_POLICIES
        results = results._replace(dmarc=outcome.decode(), policy=policy if is_enforced else None)
    return results


def _check_signatures(message: Message, dkim: Results, dmarc: Results) -> tuple[str | None, bool]:
    """Return the DKIM token, and whether DMARC passed for the From domain without a replayable signature."""
    header = message.header
    signers = [
        *filter(
            None, (_parse_signing_domain(properties) for outcome, properties in dkim if outcome == b"pass")
        )
    ]
    dmarc_domains = [
        parse_dns_name(properties.get(b"from", b"")) for outcome, properties in dmarc if outcome == b"pass"
    ]
    if not (signers or dmarc_domains) or message.has_duplicate_field or not message.has_field("from"):
        return _get_failure_token(dkim), False

    # Other verifiers accept weak signatures, and may not report which of a domain's signatures passed.
    signatures = [*map(parse_tags, header.get_values(b"dkim-signature"))]
    if len(signatures) > MAX_SIGNATURES:
        return None, False
    weak_signers, partial_signers = set(), set()
    for tags in signatures:
        if signer := parse_dns_name(tags.get(b"d", b"")):
            if is_weak(tags):
                weak_signers.add(signer)
            elif not covers_fields(tags[b"h"].lower(), message):
                partial_signers.add(signer)

    author = get_dns_domain(message.author)
    candidates = [
        (signer, is_aligned(signer, author) and signer not in partial_signers)
        for signer in signers
        if signer not in weak_signers
    ]
    token = (
        format_pass(*max(candidates, key=lambda pair: pair[1])) if candidates else _get_failure_token(dkim)
    )
    # The DMARC pass may depend solely on a weak or partial signature.
    is_replayable = any(is_aligned(signer, author) for signer in weak_signers | partial_signers)
    return token, bool(author and author in dmarc_domains and not is_replayable)


def _iter_trusted_clauses(
    header: Header, authserv_ids: Collection[str], queue_id: bytes
) -> Iterator[list[bytes]]:
    """Yield the clauses of each trusted field, top first. Stop at the first sign of forgery."""
    prefixes = tuple(name.removesuffix(QUEUE_ID).lower().encode() + b"/" for name in authserv_ids)
    trusted = {prefix + queue_id.lower() for prefix in prefixes}
    for value in header.get_values(b"authentication-results"):
        syntax = strip_comments_and_quotes(
            _POLICY_COMMENT.sub(rb"dmarc=fail policy.dmarc=\1 (", value.lower())
        )
        if syntax is None:
            return  # It may be the verifier's field, in which case any later one is forged.
        verifier, *clauses = syntax.replace(b'"', b"").split(b";")
        name = b"".join(verifier.split()[:1])
        if name in trusted:
            yield clauses
        elif name.startswith(prefixes):
            return  # Allow only one guess at the queue id.


def _parse_results(clauses: list[bytes], method: bytes) -> Results:
    matches = filter(None, map(_RESULT.match, clauses))
    return [(match[2], dict(_PROPERTY.findall(match.string))) for match in matches if match[1] == method]


def _get_failure_token(results: Results) -> str | None:
    """Return the token for DKIM `results` that hold no acceptable pass."""
    outcomes = {outcome for outcome, _ in results}
    if not outcomes or b"temperror" in outcomes:
        return None
    return "none" if outcomes == {b"none"} else "fail"


def _parse_signing_domain(properties: dict[bytes, bytes]) -> str | None:
    if properties.get(b"a") == b"rsa-sha1":
        return None
    return parse_dns_name(properties.get(b"d") or properties.get(b"i", b"").rpartition(b"@")[2])
