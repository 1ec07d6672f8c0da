"""Signed mail under the default settings, beside bogofilter: what most sites get."""

import sys
from collections.abc import Iterable
from contextlib import suppress

import dkim

from benchmarks.bench import Bench, measure_trainer, run_site_milter
from benchmarks.meters import Cost, measure_milter_cost, print_row
from benchmarks.peer import has_bogofilter, run_bogofilter, train_bogofilter
from milter_nb.auth.domains import get_dns_domain
from milter_nb.message.reader import Reader
from milter_nb.milter.client import build_commands
from milter_nb.server.address import request_headers
from tests.support.dns import run_dns_server
from tests.support.signing import Signer

_MAX_SIGNED_MESSAGES = 1000  # Signing in Python is slow.
_KEYS = 8  # So is making keys. Each domain has one of these under its own name.
_ROUNDS = 5
_FIELDS = ("from", "to", "cc", "reply-to", "subject", "date", "message-id", "mime-version", "content-type")


def measure_signed(bench: Bench) -> None:
    """Both learn every other message and score the rest, in turns. Each row is the median of its turns."""
    if not has_bogofilter():
        return
    messages, keys = _sign_messages(raw for _, raw in bench.mail[1::2][:_MAX_SIGNED_MESSAGES])
    with run_dns_server(keys, ttl=3600) as dns:
        site = bench.create_site(min_lessons=1, dkim=True, nameservers=[dns.address])
        spam, ham = (
            site.write_folder(raw for given, raw in bench.mail[::2] if given == label)
            for label in ("spam", "ham")
        )
        measure_trainer(site, "--spam", spam, "--ham", ham)
        train_bogofilter(site, spam, ham)
        files, unchecked = site.write_folder(messages), bench.create_site(min_lessons=1, db=site.db)
        with run_site_milter(site) as milter, run_site_milter(unchecked) as plain:
            statuses = [request_headers(milter[0], build_commands(raw))["X-Spam-Status"] for raw in messages]
            turns = [
                (
                    run_bogofilter(site, files, "-T"),
                    measure_milter_cost(*milter, messages),
                    measure_milter_cost(*plain, messages),
                )
                for _ in range(_ROUNDS)
            ]
        with run_site_milter(site, workers=2) as milter:
            both = measure_milter_cost(*milter, messages, connections=10)
    theirs, on, off = map(_get_median, zip(*turns, strict=True))
    print_row("signed mail: bogofilter, in bulk", theirs, len(messages))
    print_row(f"signed mail: DKIM on, {theirs.cpu / on.cpu:.2f} times as fast", on, len(messages))
    print_row(f"signed mail: DKIM off, {theirs.cpu / off.cpu:.2f} times as fast", off, len(messages))
    print_row("signed mail: DKIM on, 2 workers, cold", both, len(messages))
    passed = sum("dkim=aligned:" in status or "dkim=pass:" in status for status in statuses)
    print(f"{passed} of {len(messages)} signed messages passed DKIM.", file=sys.stderr)


def _sign_messages(mail: Iterable[bytes]) -> tuple[list[bytes], dict[str, bytes]]:
    """Sign as the author's domain would, with RSA-2048. The signatures that the mail came with stay."""
    signers: dict[str, Signer] = {}
    messages, reader = [], Reader()
    for raw in mail:
        domain = get_dns_domain(reader.read_header(raw).author) or "example.org"
        if domain not in signers:
            signers[domain] = Signer(domain, selector="benchmark", bits=2048, seed=1 + len(signers) % _KEYS)
        with suppress(dkim.DKIMException, IndexError):  # It cannot sign malformed mail.
            messages.append(signers[domain].sign(raw, headers=_FIELDS).replace(b"\r\n", b"\n"))
    return messages, {signer.key_name: signer.record for signer in signers.values()}


def _get_median(costs: Iterable[Cost]) -> Cost:
    return sorted(costs)[_ROUNDS // 2]
