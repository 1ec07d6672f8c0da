"""Mail from a chosen sender, with the text of sample spam or ham, so that the model's view is known."""

import re
from itertools import count

from ada_url import idna

from milter_nb.samples import generate_sample_mail

KIM, LEE = "kim@example.org", "lee@example.org"
_SPAM, _HAM = (
    generate_sample_mail(True, 2)[1],
    generate_sample_mail(False, 1)[0],
)  # A trained site has learned these.
_numbers = count()


def build_message(author, *fields, spam=True):
    """Build a distinct message from `author`, with the extra header `fields`."""
    number = next(_numbers)
    sample = _SPAM if spam else _HAM
    rest = re.sub(rb"(?m)^(?:Received|From|Reply-To|List-\w+|Precedence|Date): .*\n(?:\t.*\n)*", b"", sample)
    rest = rest.replace(b"Subject: ", b"Subject: %d " % number, 1)
    for name in {field.partition(":")[0] for field in fields}:
        rest = re.sub(rb"(?m)^%s: .*\n" % name.encode(), b"", rest, count=1)
    return "".join(f"{field}\n" for field in (f"From: {author}", *fields)).encode() + rest


def build_ambiguous_from(signed_address, rejoined_address):
    """Return a From value whose address changes when its 998-byte lines are rejoined."""
    first = 'From: "'.ljust(997, "p").removeprefix("From: ")
    second = f' " <{signed_address}> (" <{rejoined_address}> ('.ljust(997, "p")
    return f"{first}\\\n{second}\\\n ))"


def add_delivery_headers(raw, client="192.0.2.7", name="unknown", dkim="none"):
    """Return the message as it is stored after it has passed the milter."""
    top = f"X-Spam-Status: No, verdict=ham dkim={dkim}\nReceived: from helo.example.net ({name} [{client}])\n"
    return f"{top}\tby mx.example.org (Postfix) with ESMTP id 4A1B2C\n".encode() + raw


def add_dkim_pass(raw, **route):
    """Return the message as stored, with a recorded signature of From's domain."""
    domain = idna.encode(re.search(rb"From: .*@([^\s>]+)", raw)[1]).decode()
    return add_delivery_headers(raw, dkim=f"aligned:{domain}", **route)
