"""Authenticates a sender by DKIM, SPF and DMARC. It does no network I/O.

The DKIM result is an ASCII token that is safe in a header:

    none            no signature, or only by keys in test mode (t=y)
    fail            signed, but no acceptable signature verified
    pass:DOMAIN     DOMAIN's signature verified
    aligned:DOMAIN  the same, and DOMAIN and the From address share an organisational domain,
                    and the signature covers Subject, and any Reply-To outside that domain

None means no result: a key lookup failed, or the message exceeds a limit.
"""
