"""Runs the openspf.org test suite through the milter's resolver and a name server on loopback.

    python -m benchmarks.spf_suite rfc7208-tests.yml

It needs PyYAML. Explanation texts are not compared, because the milter does not fetch them.
"""

import select
import socketserver
import sys
import threading
import time
from pathlib import Path

import dns.message
import dns.name
import dns.rcode
import dns.rdata
import dns.rrset
import yaml
from dns.rdtypes.ANY.TXT import TXT

from milter_nb.auth import spf
from milter_nb.auth.lookups import Lookups, PendingLookups
from milter_nb.server.resolver import DEADLINE_SECONDS, Resolver


def build_record(record_type, value):
    if record_type == "TXT":
        texts = [text.encode() for text in ([value] if isinstance(value, str) else value)]
        chunks = [text[start : start + 255] for text in texts for start in range(0, len(text), 255)]
        return TXT("IN", "TXT", chunks or [b""])
    if record_type == "MX":
        value = f"{value[0]} {value[1].rstrip('.')}."
    return dns.rdata.from_text("IN", record_type, value, origin=dns.name.root, relativize=False)


class ZoneHandler(socketserver.BaseRequestHandler):
    """Serves `server.zone`, in the suite's format. A TIMEOUT entry gives SERVFAIL, which is faster."""

    def handle(self):
        packet, sock = self.request
        query = dns.message.from_wire(packet)
        response = dns.message.make_response(query)
        owner, record_type, visited = query.question[0].name, query.question[0].rdtype.name, set()
        while owner not in visited:
            visited.add(owner)
            entries = self.server.zone.get(b".".join(owner.labels[:-1]).decode().lower(), [])
            pairs = [pair for entry in entries if entry != "TIMEOUT" for pair in entry.items()]
            if not any(name == "TXT" for name, _ in pairs):  # The suite expects its drivers to do this.
                pairs += [("TXT", value) for name, value in pairs if name == "SPF"]
            values = [value for name, value in pairs if name == record_type and value != "NONE"]
            if "TIMEOUT" in values or ("TIMEOUT" in entries and not values):
                response.set_rcode(dns.rcode.SERVFAIL)
            elif values:
                records = [build_record(record_type, value) for value in values]
                response.answer.append(dns.rrset.from_rdata(owner, 0, *records))
            elif target := dict(pairs).get("CNAME"):
                response.answer.append(dns.rrset.from_rdata(owner, 0, build_record("CNAME", target)))
                owner = dns.name.from_text(target)
        sock.sendto(response.to_wire(max_size=65535), self.client_address)


def evaluate_case(case, resolver):
    local_part, _, domain = (case["mailfrom"] or f"@{case['helo']}").rpartition("@")
    lookups, deadline = Lookups(resolver.get_cached_answer), time.monotonic() + DEADLINE_SECONDS
    spf._results.clear()
    while True:
        try:
            return spf.evaluate_spf(case["host"], local_part, domain, case["helo"], lookups)
        except PendingLookups as pending:
            resolver.start_lookup(pending.queries, None, deadline)
            select.select([resolver], [], [])
            [(_, answers)] = resolver.pop_results()
            lookups.answers |= answers
            lookups.has_expired = not answers


def run_suite(path):
    passed_count = total_count = 0
    with socketserver.UDPServer(("127.0.0.1", 0), ZoneHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for section in yaml.safe_load_all(path.read_bytes()):
            server.zone = {name.lower(): entries for name, entries in section["zonedata"].items()}
            resolver = Resolver((f"127.0.0.1:{server.server_address[1]}",))
            for name, case in section["tests"].items():
                expected = case["result"] if isinstance(case["result"], list) else [case["result"]]
                result = evaluate_case(case, resolver)
                passed_count, total_count = passed_count + (result in expected), total_count + 1
                if result not in expected:
                    print(f"{name}: {result}, expected {' or '.join(expected)}")
        server.shutdown()
    print(f"{passed_count} of {total_count} passed")


if __name__ == "__main__":
    run_suite(Path(sys.argv[1]))
