"""Gives a background text the headers and markup that mail of its kind usually has."""

import re
from html import escape
from random import Random

from milter_nb.training.background import BULK_KINDS, PLACEHOLDER_TO

_LINK = re.compile(r"\[([^\]\n]{2,60})\]")
_TOP_LEVEL_DOMAINS = (".com", ".com", ".com", ".org", ".net", ".de", ".example")
_MAILERS = ("Apple Mail (2.3774)", "Microsoft Outlook 16.0", "iPhone Mail (22B91)", "Mozilla Thunderbird")
_BULK_FIELDS = (
    *("Feedback-ID", "X-Campaign-ID", "X-Mailer", "X-Entity-ID", "X-Job", "X-Report-Abuse", "Errors-To"),
    *("X-Complaints-To", "X-CSA-Complaints", "X-Priority", "List-Id", "X-Message-ID"),
)
# The outgoing servers of large mailbox providers, which carry much ham and also some spam.
_PROVIDERS = (
    ("mail-sor-f{}.google.com", "209.85.220.{}", "gmail.com"),
    ("mail-wr1-f{}.google.com", "209.85.221.{}", "gmail.com"),
    ("mail-oln0400920{}.outbound.protection.outlook.com", "40.92.22.{}", "outlook.com"),
    ("sonic3{}.consmr.mail.ne1.yahoo.com", "66.163.187.{}", "yahoo.com"),
)
_HTML_RATES = {"newsletter": 0.97, "notice": 0.85, "personal": 0.7}  # 0.2 for other kinds.
_STYLES = (
    "font-family:Arial,Helvetica,sans-serif;font-size:14px;line-height:20px;color:#333333",
    "margin:0;padding:0 20px;font-size:16px;color:#000000;text-align:center",
    "padding:10px;font-family:Georgia,serif;color:#666666;background-color:#ffffff",
)
_BOUNCE_SENTENCES = (
    "This is the mail system. We are sorry to have to inform you of a failure.",
    "Your message could not be delivered to one or more recipients: unknown user.",
    "This is a permanent error. Delivery to the following address failed.",
    "For assistance, write to the postmaster and include this report.",
)
_DOCUMENT_STARTS = (
    '<!DOCTYPE html PUBLIC "-//W3C//DTD XHTML 1.0 Transitional//EN">'
    '<html xmlns="http://www.w3.org/1999/xhtml"><head>'
    '<meta http-equiv="Content-Type" content="text/html; charset=UTF-8"><title></title></head>',
    '<!doctype html><html lang="en"><head><meta charset="utf-8"><meta name="viewport" '
    'content="width=device-width, initial-scale=1"><style type="text/css">body{margin:0}</style></head>',
    "<html><head></head>",
    "",
)


def render_message(entry: dict[str, str], random: Random) -> bytes:
    """Return the message that `entry` describes, as an MX would store it."""
    # Vary the top-level domain, or only the reserved one would have ham.
    author = entry["from"].replace(".example", random.choice(_TOP_LEVEL_DOMAINS))
    domain, kind = author.rstrip(">").rpartition("@")[2], entry["kind"]
    is_bulk = kind in BULK_KINDS
    uses_service = random.random() < (0.7 if is_bulk else 0.3)
    host_domain = f"{_generate_token(random, 3)}mail.com" if uses_service else domain
    host = f"{random.choice(('mail', 'mta', 'smtp', 'out', 'mx'))}{random.randrange(200)}.{host_domain}"
    client = ".".join(str(random.randrange(11, 100)) for _ in range(4))
    id_host, signature_count = random.choice((domain, host)), random.randrange(is_bulk, 2 + is_bulk)
    if kind == "personal" and random.random() < 0.7:
        host, client, provider = (part.format(random.randrange(30, 70)) for part in random.choice(_PROVIDERS))
        if random.random() < 0.5:
            author, domain = author.replace(domain, provider), provider
        host_domain, id_host, signature_count = domain, f"mail.{domain}", 1
    address = author.rpartition("<")[2].rstrip(">")
    envelope_sender = f"bounce-{_generate_token(random, 8)}@{host_domain}" if is_bulk else address
    link_host = random.choice((f"www.{domain}", domain, f"click.{domain}", f"links.{host_domain}"))
    content_fields, body = _render_body(entry, link_host, random)
    zone = random.choice(("+0000", "+0000 (UTC)", "-0500", "-0700", "+0100"))
    fields = [
        f"From: {author}",
        PLACEHOLDER_TO,
        f"Subject: {entry['subject']}",
        f"Date: Mon, 12 Jan 2026 10:00:00 {zone}",
        f"Message-ID: <{_generate_token(random, 12)}@{id_host}>",
        "MIME-Version: 1.0",
        *content_fields,
        *_generate_optional_fields(entry, address, host_domain, random),
    ]
    if random.random() < 0.5:
        random.shuffle(fields)
    spf_results = f"spf=pass spf_domain={domain} dmarc=pass", f"spf=pass spf_domain={domain} dmarc=none"
    unsigned_results = "none " + (*spf_results, "spf=pass dmarc=none", "spf=none dmarc=none")[len(body) % 4]
    trace = [
        f"Return-Path: <{'' if kind in ('bounce', 'autoreply') else envelope_sender}>",
        f"X-Spam-Status: No, verdict=ham dkim={f'aligned:{domain}' if signature_count else unsigned_results}",
        f"Received: from {host} ({host} [{client}]) by mx (Postfix) with ESMTPS",
        *[f"DKIM-Signature: v=1; d={domain}"] * signature_count,
        *[f"Received: by {host} with HTTP id {_generate_token(random, 6)}"] * random.randrange(2),
    ]
    return "\n".join([*trace, *fields, "", body]).encode()


def _generate_token(random: Random, byte_count: int) -> str:
    return random.randbytes(byte_count).hex()


def _generate_optional_fields(entry: dict[str, str], address: str, domain: str, random: Random) -> list[str]:
    kind, fields = entry["kind"], []
    if kind in BULK_KINDS:
        names = random.sample(_BULK_FIELDS, random.randrange(4))
        fields += [f"{name}: {_generate_token(random, 5)}" for name in names]
        fields += [f"Reply-To: {random.choice((address, 'reply@' + domain))}"] * random.randrange(2)
    if kind == "newsletter":
        fields.append(f"List-Unsubscribe: <mailto:unsubscribe@{domain}>, <https://{domain}/unsubscribe>")
        fields += ["List-Unsubscribe-Post: List-Unsubscribe=One-Click", "Precedence: bulk"][
            : random.randrange(3)
        ]
    elif kind == "personal" and random.random() < 0.4:
        fields.append(f"{random.choice(('X-Mailer', 'User-Agent'))}: {random.choice(_MAILERS)}")
    elif kind == "form":
        fields += [f"Reply-To: visitor@{_generate_token(random, 3)}.com", "X-Mailer: PHPMailer 6.9"]
    elif kind in ("bounce", "autoreply"):
        fields.append("Auto-Submitted: auto-replied")
    if entry["subject"].startswith("Re:"):
        cited_id = f"<{_generate_token(random, 12)}@{domain}>"
        fields += [f"In-Reply-To: {cited_id}", f"References: {cited_id}"]
    return fields


def _render_body(entry: dict[str, str], link_host: str, random: Random) -> tuple[list[str], str]:
    """Return the content fields and the body: plain text, HTML, or both."""

    def generate_url() -> str:
        path = random.choice(("c/", "ls/click?upn=", "?utm_source=email&id=", ""))
        return f"https://{link_host}/{path}{_generate_token(random, 12)}"

    kind, text = entry["kind"], entry["text"].strip()
    plain_text = _LINK.sub(lambda link: f"{link[1]}: {generate_url()}", text)
    if kind == "bounce":
        status = (
            f"Content-Type: message/delivery-status\n\nReporting-MTA: dns; {link_host}\n\n"
            f"Final-Recipient: rfc822; {_generate_token(random, 3)}@{link_host}\n"
            "Action: failed\nStatus: 5.1.1"
        )
        plain_text = "\n".join([*random.sample(_BOUNCE_SENTENCES, 3), plain_text])
        original = f"Content-Type: message/rfc822\n\nSubject: Note\n\n{text.splitlines()[-1]}"
        body = f"--b\n\n{plain_text}\n--b\n{status}\n--b\n{original}\n--b--"
        return ["Content-Type: multipart/report; report-type=delivery-status; boundary=b"], body
    charset = random.choice(("utf-8", "UTF-8", '"utf-8"', '"UTF-8"'))
    plain_type, html_type = (f"Content-Type: text/{name}; charset={charset}" for name in ("plain", "html"))
    encoding = f"Content-Transfer-Encoding: {random.choice(('7bit', '8bit'))}"
    if random.random() > _HTML_RATES.get(kind, 0.2):
        return [plain_type, encoding], plain_text
    linked = _LINK.sub(lambda link: f'<a href="{generate_url()}">{link[1]}</a>', escape(text, quote=False))
    html = _render_layout(linked.split("\n"), kind in BULK_KINDS, generate_url(), random)
    if random.random() < 0.25:
        return [html_type, encoding], html
    boundary = _generate_token(random, 12)
    body = f"--{boundary}\n{plain_type}\n\n{plain_text}\n--{boundary}\n{html_type}\n\n{html}\n--{boundary}--"
    return [f'Content-Type: multipart/alternative; boundary="{boundary}"'], body


def _render_layout(lines: list[str], is_bulk: bool, image_url: str, random: Random) -> str:
    if not is_bulk:
        template = random.choice(('<div dir="ltr">{}</div>', "<html><body><p>{}</p></body></html>"))
        return template.format("<br>".join(lines))
    style, tag = random.choice(_STYLES), random.choice(("p", "div", "span", "font", "strong", "h2"))
    rows = "".join(
        f'<tr><td align="center" style="{style}"><{tag}>{line}</{tag}><br></td></tr>' for line in lines
    )
    image = f'<img src="{image_url}.png" width="600" border="0" alt="">'
    table = f'<table width="100%" border="0" cellpadding="0" cellspacing="0"><tbody>{rows}</tbody></table>'
    return f"{random.choice(_DOCUMENT_STARTS)}<body><center>{image}{table}</center></body></html>"
