"""Fuzzes the Office parser, the replies of the parser process and the annotations. From the top of the checkout:

NUMBA_BOUNDSCHECK=1 python -m tests.fuzz.fuzz_documents 600

No exception may escape, and the annotations must stay within their lines and limits. PDFium is not a target,
because it may crash: it runs in a process of its own.
"""

import sys
import zipfile

from milter_nb.message.documents import limits
from milter_nb.message.documents.content import ContentBuilder, decode_content
from milter_nb.message.documents.office import extract_office
from milter_nb.message.excerpt import split_sections
from milter_nb.message.reader import Reader
from tests.fuzz.driver import run_fuzzer
from tests.support.documents import build_docx, build_zip

READER = Reader()
NAMES = ["word/document.xml", "content.xml", "xl/worksheets/sheet1.xml", "_rels/.rels"]
ELEMENTS = [
    *["w:t", "w:r", "w:p", "w:vanish", "w:instrText", "w:fldChar", "text:h", "text:s", "si", "f", "v"],
    'c t="str"',
    'Relationship TargetMode="External" Target="http://a@b.example/"',
    'text:a xlink:href="//é.example"',
    'w:fldSimple w:instr="HYPERLINK http://c.example"',
]
TEXTS = ["word", " ", "http://", "d.example", "pаypal", "\u202e", "&#10;", "@", "%", "\ufdfa" * 200]
ARCHIVE = build_docx("<w:p><w:t>word</w:t></w:p>", "https://a.example/")


def build_xml(data):
    """Map `data` to well-formed XML, which random bytes seldom are."""
    output, stack = ["<x>"], ["x"]
    for byte in data:
        if byte < 90:
            element = ELEMENTS[byte % len(ELEMENTS)]
            output.append(f"<{element}>")
            stack.append(element.split()[0])
        elif byte < 170 and len(stack) > 1:
            output.append(f"</{stack.pop()}>")
        else:
            output.append(TEXTS[byte % len(TEXTS)])
    return "".join(output + [f"</{name}>" for name in reversed(stack)])


def corrupt_archive(data):
    archive = bytearray(ARCHIVE)
    for index in range(0, min(len(data) - 2, 24), 3):
        archive[int.from_bytes(data[index : index + 2]) % len(archive)] = data[index + 2]
    return bytes(archive)


def run_input(data):
    mode, rest = sum(data[:1]), data[1:]
    name, builder = NAMES[mode >> 2 & 3], ContentBuilder()
    if mode & 3 == 0:
        extract_office(corrupt_archive(rest), builder)
    elif mode & 3 < 3:
        xml = build_xml(rest) if mode & 1 else b'<?xml version="1.0"' + b"?><t>" * (mode >> 7) + rest
        extract_office(build_zip({name: xml}, zipfile.ZIP_STORED), builder)
    content = decode_content(rest if mode & 3 == 3 else builder.build_content().encode())
    message = READER.read_incoming(b"\n")
    READER.add_documents(message, [content])
    annotations = split_sections(message.excerpt).annotations
    assert all(line.startswith(b"document-") for line in annotations.decode().encode().splitlines())
    assert len(annotations) < limits.MAX_EXCERPT_TEXT_BYTES + limits.MAX_EXCERPT_LINK_BYTES + 40


if __name__ == "__main__":
    run_fuzzer(run_input, float(sys.argv[1]))
