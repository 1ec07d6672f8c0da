"""Decodes charsets and RFC 2047 encoded words as leniently as a mail client does."""

import binascii
import codecs
import io
import re
from functools import lru_cache

import webencodings

from milter_nb.message import limits
from milter_nb.message.limits import Budget
from milter_nb.message.transfer_encoding import decode_base64

_ENCODED_WORD = re.compile(
    rb"=\?([^?\s*]{0,40}+)[^?\s]{0,20}+\?([bq])\?([^?]*+(?:\?(?!=)[^?]*+){0,3})\?=", re.I
)
_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF8)
# Text in these codecs can consist of ASCII bytes and still need decoding.
_ASCII_INCOMPATIBLE_CODECS = ("utf-16", "iso2022", "utf-7", "hz")
_CHUNK_BYTES = 1 << 16
_ESCAPE, _EQUALS = b"\x1b="  # `in` finds an int several times faster than a bytes object.
_WINDOWS_PREFIX = re.compile(r"^(?:cp|win)-?")
# Labels that browsers reject or map to a narrower charset than mail clients do.
_MAIL_LABELS = {
    **dict.fromkeys(["us-ascii", "ascii"]),
    **{name: name for name in ("utf-7", "cp437", "cp850", "cp932", "cp936", "cp949", "cp950")},
    "unicode-1-1-utf-7": "utf-7",
    "gbk": "gb18030",
    "hz-gb-2312": "hz",
    "iso-2022-jp": "iso2022_jp_ext",
    "iso-2022-kr": "iso2022_kr",
}


@lru_cache(maxsize=256)
def look_up_codec(label: bytes) -> str | None:
    """Return the Python codec for the charset `label`, or None if it is unknown or just us-ascii."""
    name = label.decode("latin-1").partition("(")[0].strip("' \t").lower()
    if name in _MAIL_LABELS:
        return _MAIL_LABELS[name]
    encoding = webencodings.lookup(name) or webencodings.lookup(
        _WINDOWS_PREFIX.sub("windows-", name.replace("_", "-"))
    )
    if encoding is None or encoding.name in ("replacement", "x-user-defined"):
        return None
    return _MAIL_LABELS.get(encoding.name) or str(encoding.codec_info.name)


def transcode_to_utf8(
    data: bytes, codec: str | None, fallback_codec: str | None = None, budget: Budget | None = None
) -> bytes:
    """Transcode `data` from `codec` to UTF-8, and charge decoding errors to `budget`.

    If `codec` is None, `data` is taken as UTF-8 if valid, else as `fallback_codec` or Windows-1252.
    """
    is_ascii = data.isascii()
    if not is_ascii and data.startswith(_BYTE_ORDER_MARKS):
        codec = "utf-8" if data.startswith(codecs.BOM_UTF8) else "utf-16"
    elif codec is None and _ESCAPE in data and b"\x1b$B" in data:
        codec = "iso2022_jp_ext"
    if codec == "utf-8" or (is_ascii and not (codec and codec.startswith(_ASCII_INCOMPATIBLE_CODECS))):
        return data
    if codec is None:
        try:
            data.decode()
        except UnicodeDecodeError:
            codec = fallback_codec if fallback_codec and not fallback_codec.startswith("utf") else "cp1252"
        else:
            return data
    if budget and (len(data) > _CHUNK_BYTES or budget.steps < limits.DECODING_ERROR_COST * len(data)):
        return _transcode_in_chunks(data, codec, budget)
    if table := _build_decoding_table(codec):
        return codecs.charmap_decode(data, "strict", table)[0].encode()
    text = data.decode(codec, "replace")
    if budget:
        budget.spend_steps(limits.DECODING_ERROR_COST * text.count("\ufffd"))
    return text.encode(errors="replace")


def _transcode_in_chunks(data: bytes, codec: str, budget: Budget) -> bytes:
    """Transcode `data` in chunks, to bound memory and the time spent on decoding errors.

    A whole text as `str` can take four times its encoded size.
    """
    table, decoder, result = (
        _build_decoding_table(codec),
        codecs.getincrementaldecoder(codec)("replace"),
        io.BytesIO(),
    )
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk = data[start : start + _CHUNK_BYTES]
        if table:
            text = codecs.charmap_decode(chunk, "strict", table)[0]
        else:
            try:
                text = decoder.decode(chunk, start + _CHUNK_BYTES >= len(data))
            except UnicodeError:  # An unterminated escape sequence.
                text = chunk.decode(codec, "replace")
                decoder.reset()
            # The UTF-7 decoder rescans its pending input with each chunk, so that is charged too.
            if not budget.spend_steps(
                limits.DECODING_ERROR_COST * text.count("\ufffd") + 10 * len(decoder.getstate()[0])
            ):
                result.write(text.encode(errors="replace") + data[start + _CHUNK_BYTES :].replace(b"\0", b""))
                break  # The rest is copied undecoded, so its ASCII text stays readable.
        result.write(text.encode(errors="replace"))
    return result.getvalue()


@lru_cache
def _build_decoding_table(codec: str) -> str | None:
    """Return a complete decoding table if `codec` is a single-byte charset, else None."""
    table = bytes(range(256)).decode(codec, "replace")
    return table if len(table) == 256 and not codec.startswith((*_ASCII_INCOMPATIBLE_CODECS, "utf")) else None


def find_first_codec(value: bytes) -> str | None:
    """Return the codec of the first encoded word in the header `value`, or None."""
    match = _EQUALS in value and _ENCODED_WORD.search(value)
    return look_up_codec(match[1]) if match else None


def decode_header(value: bytes, fallback_codec: str | None) -> bytes:
    """Return the header `value` as UTF-8, with `fallback_codec` as in `transcode_to_utf8`.

    Adjacent encoded words are joined before decoding, since a character may be split across them.
    """
    if _EQUALS not in value:
        return transcode_to_utf8(value, None, fallback_codec)
    runs: list[tuple[str | None, bytes]] = []
    tokens = _ENCODED_WORD.split(value)
    for index in range(0, len(tokens) - 1, 4):
        literal_text, label, method, payload = tokens[index : index + 4]
        data = decode_base64(payload) if method in b"bB" else binascii.a2b_qp(payload, header=True)
        if literal_text.strip():
            runs.append((None, literal_text))
        codec = look_up_codec(label)
        if runs and runs[-1][0] == codec and not data.startswith(_BYTE_ORDER_MARKS):
            data = runs.pop()[1] + data
        runs.append((codec, data))
    return b"".join(
        transcode_to_utf8(data, codec, fallback_codec) for codec, data in [*runs, (None, tokens[-1])]
    )
