"""Defines the structural features, which users see as the fields `fact` and `fact-pair`, and their values.

Word features cannot express that two fields agree, and a new site has seen few words. Structural features
mean the same at every site. All are computed from the excerpt. The connection features are unknown, and so
absent, if it lacks their annotations.
"""

import numpy as np

_VALUES: list[tuple[str, ...]] = []


def _define_feature(*values: str) -> int:
    """Register a feature with the named `values`, and return its column index."""
    _VALUES.append(values)
    return len(_VALUES) - 1


def _define_address_match(header: str) -> int:
    """Register a feature that compares the address in `header` with the From address."""
    values = "is absent", "has no address", "is the sender", "is at From's domain", "is at another domain"
    return _define_feature(*(f"{header} {value}" for value in values))


def _define_binned_count(pattern: str, upper_bounds: tuple[int, ...]) -> int:
    """Register a count, binned by the inclusive `upper_bounds`. `pattern` formats each bin's name."""
    ranges = zip((0, *(bound + 1 for bound in upper_bounds)), upper_bounds, strict=False)
    bin_names = [str(low) if low == high else f"{low} to {high}" for low, high in ranges]
    return _define_feature(
        *(pattern.format(bin_name) for bin_name in (*bin_names, f"over {upper_bounds[-1]}"))
    )


def _define_presence(description: str) -> int:
    return _define_feature(f"no {description}", f"has {description}")


LINK_BINS, LINK_DOMAIN_BINS, DEPTH_BINS = (0, 1, 3, 8), (0, 1, 2, 4), (0, 1)
DOMAIN_BINS, DIGIT_BINS, NAME_BINS = (4, 8, 12, 16), (0, 2), (0, 1, 2, 3)
TEXT_BINS, SUBJECT_BINS, HEADER_BINS, EXCLAMATION_BINS = (
    (20, 200, 600, 1500),
    (0, 15, 35, 60),
    (7, 10, 14, 20),
    (0, 2),
)

RETURN_PATH, REPLY_TO, SENDER, MESSAGE_ID, TO = map(
    _define_address_match, ("Return-Path", "Reply-To", "Sender", "Message-ID", "To")
)
RECIPIENTS = _define_feature("To is empty", "To has a name", "To is a bare address", "To has many addresses")
SAME_DOMAIN_LINKS = _define_feature(
    "no links to compare with From",
    *(f"{share} links go to From's domain" for share in ("no", "some", "most", "all")),
)
LINKS = _define_binned_count("links: {}", LINK_BINS)
LINK_DOMAINS = _define_binned_count("link domains: {}", LINK_DOMAIN_BINS)
DEPTH = _define_binned_count("From's subdomains: {}", DEPTH_BINS)
DOMAIN_LENGTH = _define_binned_count("From's domain has {} letters", DOMAIN_BINS)
DOMAIN_HYPHEN = _define_presence("hyphen in From's domain")
DOMAIN_DIGIT = _define_presence("digit in From's domain")
MAILBOX_DIGITS = _define_binned_count("digits before From's @: {}", DIGIT_BINS)
NAME = _define_feature(
    "From has no name",
    *(f"From's name is {location}" for location in ("in its domain", "before its @", "not in its address")),
)
NAME_ENCODED = _define_presence("encoding in From's name")
NAME_WORDS = _define_binned_count("words in From's name: {}", NAME_BINS)
DOMAIN_IN_TEXT = _define_presence("mention of From's domain in the text")
MEDIA_TYPES = "text/plain", "text/html", "multipart/alternative", "multipart/mixed", "multipart/related"
LAYOUT = _define_feature(
    "no Content-Type", *(f"layout is {name}" for name in (*MEDIA_TYPES, "of another type"))
)
HTML = _define_presence("HTML")
ATTACHMENT = _define_presence("attachment")
TEXT_SIZE = _define_binned_count("text of {} bytes", TEXT_BINS)
SUBJECT_SIZE = _define_binned_count("subject of {} bytes", SUBJECT_BINS)
HEADERS = _define_binned_count("headers besides Received: {}", HEADER_BINS)
UNSUBSCRIBE = _define_presence("List-Unsubscribe")
REPLY = _define_feature("not a reply", "a reply without Re:", "Re: but cites no message", "a reply with Re:")
QUOTATION = _define_presence("quoted text")
SIGNATURE = _define_presence("DKIM-Signature")
MAILER = _define_presence("header naming the mail program")
SUBJECT_SCRIPT = _define_feature("subject is plain ASCII", "subject goes beyond ASCII")
EXCLAMATIONS = _define_binned_count("exclamation marks: {}", EXCLAMATION_BINS)
TLD_CLASS = _define_feature(
    "From's top-level domain is absent",
    *(f"From's top-level domain is {name}" for name in ("an original one", "a country's", "a newer one")),
)
TLS = _define_feature("connection with TLS", "connection without TLS")
CLIENT_NAME = _define_feature(
    "client name is the HELO name",
    "client name is at HELO's domain",
    "client name is at another domain than HELO",
    "client has no verified name",
)
CLIENT_DOMAIN = _define_feature("client name is at From's domain", "client name is not at From's domain")
HELO = _define_feature(
    "HELO is at From's domain", "HELO is at another domain than From", "HELO is not a domain"
)
CONNECTION_COLUMNS = TLS, CLIENT_NAME, CLIENT_DOMAIN, HELO
TOP_LEVEL_DOMAIN = _define_feature()  # Its value is a hash, mapped to the unused value IDs.

STRUCTURAL_FEATURE_COUNT = len(_VALUES)
# Every value of every feature has an ID below this, so a pair of IDs gives a feature index without hashing.
VALUE_ID_COUNT = 512
UNKNOWN_ID = 0
VALUE_NAMES = ["unknown", *(name for values in _VALUES for name in values)]
FIRST_VALUE_ID = np.cumsum([1, *map(len, _VALUES[:-1])])
# The column of the feature that each value ID belongs to. UNKNOWN_ID gets -1.
VALUE_COLUMNS = np.searchsorted(FIRST_VALUE_ID, np.arange(VALUE_ID_COUNT), "right") - 1
