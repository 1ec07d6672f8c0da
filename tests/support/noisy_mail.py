"""Seeded, model-written mail whose classes overlap in vocabulary, headers and connections.

Domains and addresses are reserved ones. It guards the tuning, and cannot measure accuracy.
"""

from random import Random
from typing import NamedTuple

from milter_nb.milter import codec
from milter_nb.milter.client import build_commands
from milter_nb.server.address import request_headers

_COMMON_WORDS = "the a to of and for you your we this is with on it please can will have from that our now new today time more about here".split()  # noqa: SIM905
_TOPICS = {
    "technical": "patch driver kernel build commit review regression mutex buffer test merge branch compiler warning fix register probe timeout trace release",
    "office": "meeting agenda invoice report budget schedule project draft contract payment account update order delivery team client quarter review confirm document",
    "shop": "offer sale discount price order delivery free shipping customer collection save week store online account member gift new view unsubscribe",
    "fraud": "account verify payment urgent confirm password suspended click invoice transfer fund bank claim prize winner security update document million reply",
}
_SYLLABLES = (
    "ba",
    "ri",
    "to",
    "mel",
    "kan",
    "do",
    "vi",
    "sor",
    "lu",
    "ne",
    "pra",
    "gi",
    "fo",
    "zen",
    "ta",
    "mur",
)


class Connection(NamedTuple):
    helo: str
    name: str
    address: str
    has_tls: bool


class Delivery(NamedTuple):
    """A message as sent, and the SMTP connection by which it arrives."""

    content: bytes
    connection: Connection

    @property
    def stored(self):
        helo, name, address, has_tls = self.connection
        trace = (
            f"Return-Path: <>\nReceived: from {helo} ({name} [IPv6:{address}])\n"
            f"\tby mx.example.org (Postfix) with ESMTP{'S' * has_tls} id 4A1B2C\n"
        )
        return trace.encode() + self.content

    def replace_connection(self, **changes):
        return self._replace(connection=self.connection._replace(**changes))

    def relay_through(self, host, address):
        """Return the delivery as `host` passes it on, without TLS."""
        content = self.stored.partition(b"\n")[2].replace(b"mx.example.org", host.encode())
        return Delivery(content, Connection(host, "unknown", address, False))

    def send_to_milter(self, milter):
        """Return the headers that `milter` adds."""
        helo, name, address, has_tls = self.connection
        name = f"[{address}]" if name == "unknown" else name
        commands = [
            (codec.CONNECT, b"%s\x006\xc0\x00IPv6:%s\0" % (name.encode(), address.encode())),
            (codec.MACROS, b"H{tls_version}\0%s\0" % (b"TLSv1.3" * has_tls)),
            (codec.HELO, helo.encode() + b"\0"),
        ]
        return request_headers(milter.address, commands + build_commands(self.content)[2:])


def generate_deliveries(is_spam, count, seed=0, topics=None):
    """Return `count` deliveries. Each seed has its own senders. `topics` replaces those of the class."""
    random = Random(f"{is_spam} {seed}")
    topics = topics or (
        ("fraud", "fraud", "shop", "office") if is_spam else ("technical", "office", "office", "shop")
    )
    return [_build_delivery(random, is_spam, random.choice(topics)) for _ in range(count)]


def generate_stored_mail(*arguments, **options):
    return [delivery.stored for delivery in generate_deliveries(*arguments, **options)]


def _build_delivery(random, is_spam, topic):
    def draw_flag(ham_rate, spam_rate):
        return random.random() < (spam_rate if is_spam else ham_rate)

    def generate_name():
        return "".join(random.choices(_SYLLABLES, k=random.randint(2, 3)))

    def generate_text(word_count):
        vocabularies = (
            _COMMON_WORDS,
            _TOPICS[topic].split(),
            " ".join(_TOPICS.values()).split(),
            [generate_name()],
        )
        return " ".join(map(random.choice, random.choices(vocabularies, (9, 6, 4, 1), k=word_count)))

    domain, user = f"{generate_name()}.example", generate_name()
    helo = f"mail.{domain}" if draw_flag(0.7, 0.4) else f"out.{generate_name()}.example"
    name = (
        "unknown"
        if draw_flag(0.01, 0.45)
        else f"host.{generate_name()}.test"
        if draw_flag(0.02, 0.3)
        else helo
    )
    connection = Connection(helo, name, f"3fff:{random.randrange(1, 4096):x}::25", draw_flag(0.95, 0.45))
    display_name = f"{user if draw_flag(0.8, 0.3) else generate_name()} {generate_name()}".title()
    is_reply = topic != "shop" and draw_flag(0.5, 0.03)
    headers = [
        f"From: {display_name} <{user}{random.randrange(100, 9999) if draw_flag(0.03, 0.2) else ''}@{domain}>",
        "To: kim@example.org",
        f"Subject: {'Re: ' * is_reply}{generate_text(random.randint(2, 7 if is_spam else 10)).capitalize()}",
        f"Message-ID: <{random.getrandbits(64):x}@{domain if draw_flag(0.7, 0.5) else helo}>",
        *[f"In-Reply-To: <{random.getrandbits(64):x}@example.org>"] * is_reply,
        *[f"Reply-To: {user}@{generate_name()}.test"] * draw_flag(0.03, 0.3),
        *[f"List-Unsubscribe: <https://{domain}/leave>"] * (topic == "shop" and draw_flag(0.9, 0.3)),
        *["User-Agent: Mailer 5"] * draw_flag(0.5, 0.3),
    ]
    lines = [f"> {generate_text(9)}"] * is_reply + [
        generate_text(10) + "." for _ in range(random.randint(2, 8))
    ]
    if draw_flag(0.4, 0.7):
        lines.append(
            f"https://{domain if draw_flag(0.7, 0.2) else generate_name() + '.test'}/{generate_name()}"
        )
    is_html = topic != "technical" and draw_flag(0.4, 0.6)
    headers.append(f"Content-Type: text/{'html' if is_html else 'plain'}; charset=utf-8")
    body = "\n".join(f"<p>{line}</p>" if is_html else line for line in lines)
    return Delivery("\n".join([*headers, "", body, ""]).encode(), connection)
