"""Builds PDF, Office Open XML and OpenDocument files, and messages that carry them."""

import base64
import binascii
import hashlib
import io
import zipfile
import zlib

_PASSWORD_PADDING = bytes.fromhex("28bf4e5e4e758a4164004e56fffa01082e2e00b6d0683e802f0ca9fe6453697a")
_ENCODERS = {
    "base64": base64.encodebytes,
    "quoted-printable": lambda data: binascii.b2a_qp(data, istext=False),
    "binary": bytes,
}


def _encrypt_rc4(key, data):
    state, j = list(range(256)), 0
    for i in range(256):
        j = (j + state[i] + key[i % len(key)]) % 256
        state[i], state[j] = state[j], state[i]
    output, j = bytearray(), 0
    for count, byte in enumerate(data, 1):
        i = count % 256
        j = (j + state[i]) % 256
        state[i], state[j] = state[j], state[i]
        output.append(byte ^ state[(state[i] + state[j]) % 256])
    return bytes(output)


def build_page(text):
    """Return a content stream that shows each line of `text`."""
    lines = text.encode("cp1252", "ignore").splitlines()
    return b"BT /F 9 Tf 11 TL 40 800 Td %s ET" % b" ".join(b"<%s> '" % line.hex().encode() for line in lines)


def build_pdf(*pages, url=None, annotation=b"", password=None):
    """Return a PDF with the content streams `pages`. With a user `password`, it is encrypted with RC4."""
    trailer, key = b"", None
    if password is not None:
        owner, permissions = bytes(32), b"\xfc\xff\xff\xff"
        key = hashlib.md5((password + _PASSWORD_PADDING)[:32] + owner + permissions + b"id").digest()[:5]
        user = _encrypt_rc4(key, _PASSWORD_PADDING)
        trailer = b"/ID[(id)(id)]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<%s>/U<%s>>>" % (
            owner.hex().encode(),
            user.hex().encode(),
        )

    def encrypt_data(number, data):
        return (
            _encrypt_rc4(hashlib.md5(key + number.to_bytes(5, "little")).digest()[:10], data) if key else data
        )

    kids = b" ".join(b"%d 0 R" % (3 + 2 * index) for index in range(len(pages)))
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", b"<</Type/Pages/Count %d/Kids[%s]>>" % (len(pages), kids)]
    for page in pages:
        number = len(objects) + 1
        link = (
            b"<</Subtype/Link/Rect[0 0 99 99]/A<</S/URI/URI<%s>>>>>"
            % encrypt_data(number, url).hex().encode()
            if url
            else b""
        )
        stream = encrypt_data(number + 1, zlib.compress(page, 1))
        objects += [
            b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 595 842]/Contents %d 0 R/Annots[%s]"
            b"/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>>>>>>>"
            % (number + 1, link + annotation),
            b"<</Filter/FlateDecode/Length %d>>stream\n%s\nendstream" % (len(stream), stream),
        ]
    data, table = b"%PDF-1.4\n", b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(data)
        data += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    return (
        data
        + table
        + b"trailer<</Root 1 0 R/Size %d%s>>\nstartxref\n%d\n%%%%EOF\n"
        % (len(objects) + 1, trailer, len(data))
    )


def build_zip(members, method=zipfile.ZIP_DEFLATED):
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w", method, compresslevel=1) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return output.getvalue()


def build_office_file(members, url=None):
    relationship = f'<Relationship Target="{url}" TargetMode="External"/>' if url else ""
    relationships = (
        f'<Relationships><Relationship Target="http://internal.example/"/>{relationship}</Relationships>'
    )
    return build_zip(
        {"[Content_Types].xml": "<Types/>", **members, "word/_rels/document.xml.rels": relationships}
    )


def build_docx(body, url=None):
    return build_office_file({"word/document.xml": f"<w:document>{body}</w:document>"}, url)


def build_attachment(data, media_type="application/octet-stream", name="file", encoding="base64"):
    parameter = f'; name="{name}"' if name else ""
    header = f"Content-Type: {media_type}{parameter}\nContent-Transfer-Encoding: {encoding}\n\n"
    return header.encode() + _ENCODERS[encoding](data)


def attach_parts(raw, *parts):
    """Return the message `raw` as multipart/mixed, with `parts` after its body."""
    header, _, body = raw.replace(b"\r\n", b"\n").partition(b"\n\n")
    fields = [
        field.replace(b"\0", b"\n")
        for field in header.replace(b"\n ", b"\0 ").replace(b"\n\t", b"\0\t").split(b"\n")
    ]
    inner = b"".join(field + b"\n" for field in fields if field.lower().startswith(b"content-"))
    outer = b"".join(field + b"\n" for field in fields if not field.lower().startswith(b"content-"))
    children = b"".join(b"--attached\n%s\n" % part for part in (inner + b"\n" + body, *parts))
    return outer + b"Content-Type: multipart/mixed; boundary=attached\n\n" + children + b"--attached--\n"
